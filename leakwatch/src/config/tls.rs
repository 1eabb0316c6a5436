//! The `tls_server_config` of a web config file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{NamedGroup, RootCertStore, ServerConfig, version};

/// Many times a file with a certificate chain in it.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WrittenTls {
    cert: Option<String>,
    cert_file: Option<PathBuf>,
    key: Option<String>,
    key_file: Option<PathBuf>,
    client_ca: Option<String>,
    client_ca_file: Option<PathBuf>,
    client_auth_type: Option<ClientAuth>,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
    cipher_suites: Option<Vec<String>>,
    curve_preferences: Option<Vec<Curve>>,
    /// Go ignores it too.
    #[serde(rename = "prefer_server_cipher_suites")]
    _prefer_server_cipher_suites: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum ClientAuth {
    #[serde(rename = "NoClientCert", alias = "", alias = "RequestClientCert")]
    None,
    #[serde(rename = "RequireAnyClientCert", alias = "RequireClientCert")]
    Unverified,
    #[serde(rename = "VerifyClientCertIfGiven")]
    IfGiven,
    #[serde(rename = "RequireAndVerifyClientCert")]
    Required,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls10,
    Tls11,
    Tls12,
    Tls13,
}

#[derive(Clone, Copy, Deserialize)]
enum Curve {
    #[serde(rename = "CurveP256")]
    P256,
    #[serde(rename = "CurveP384")]
    P384,
    #[serde(rename = "CurveP521")]
    P521,
    X25519,
}

pub struct Tls {
    pub server: Arc<ServerConfig>,
    allowed_names: Vec<String>,
}

impl Tls {
    /// For a client whose certificate, if it has shown one, is verified.
    pub fn allows(&self, certificate: Option<&CertificateDer>) -> bool {
        let has_name = |certificate: webpki::EndEntityCert| {
            self.allowed_names
                .iter()
                .any(|allowed| match ServerName::try_from(allowed.as_str()) {
                    Ok(address @ ServerName::IpAddress(_)) => certificate
                        .verify_is_valid_for_subject_name(&address)
                        .is_ok(),
                    _ => certificate
                        .valid_dns_names()
                        .chain(certificate.valid_uri_names())
                        .any(|name| name == allowed),
                })
        };
        self.allowed_names.is_empty()
            || certificate
                .and_then(|der| der.try_into().ok())
                .is_some_and(has_name)
    }
}

impl WrittenTls {
    /// `None` if it asks for no TLS. Paths are relative to `folder`.
    pub fn load(self, folder: &Path) -> Result<Option<Tls>> {
        let text = |key: &str, inline: &Option<String>, file: &Option<PathBuf>| match (inline, file)
        {
            (Some(_), Some(_)) => bail!("it has both {key} and {key}_file: remove one"),
            (_, Some(file)) => read_small(&folder.join(file)).map(Some),
            (inline, None) => Ok(inline.clone()),
        };
        let (chain, key) = (
            text("cert", &self.cert, &self.cert_file)?,
            text("key", &self.key, &self.key_file)?,
        );
        let (authorities, auth) = (
            text("client_ca", &self.client_ca, &self.client_ca_file)?,
            self.client_auth_type.unwrap_or(ClientAuth::None),
        );
        let allowed_names = self.client_allowed_sans.clone().unwrap_or_default();
        if chain.is_none()
            && key.is_none()
            && authorities.is_none()
            && auth == ClientAuth::None
            && allowed_names.is_empty()
        {
            return Ok(None);
        }
        let (chain, key) = chain
            .zip(key)
            .context("it needs both cert_file and key_file")?;
        let key = PrivateKeyDer::from_pem_slice(unmarked(&key))
            .context("key_file has no private key: give one in PEM, without a passphrase")?;
        let provider = Arc::new(self.provider()?);
        let range =
            self.min_version.unwrap_or(Version::Tls12)..=self.max_version.unwrap_or(Version::Tls13);
        let versions = [
            (Version::Tls12, &version::TLS12),
            (Version::Tls13, &version::TLS13),
        ];
        let versions: Vec<_> = versions
            .into_iter()
            .filter(|(name, _)| range.contains(name))
            .map(|(_, version)| version)
            .collect();
        let builder =
            ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
        let builder = builder.context(
            "its versions, cipher suites and curves leave nothing to offer: allow TLS12 or TLS13",
        )?;
        let builder = match (auth, authorities) {
            (ClientAuth::None, None) if allowed_names.is_empty() => builder.with_no_client_auth(),
            (ClientAuth::IfGiven | ClientAuth::Required, Some(authorities)) => {
                let mut roots = RootCertStore::empty();
                for certificate in certificates(&authorities, "client_ca_file")? {
                    roots
                        .add(certificate)
                        .context("client_ca_file has a damaged certificate")?;
                }
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
                builder.with_client_cert_verifier(
                    if auth == ClientAuth::IfGiven {
                        verifier.allow_unauthenticated()
                    } else {
                        verifier
                    }
                    .build()?,
                )
            }
            _ => bail!(
                "to check clients, give client_ca_file and `client_auth_type: RequireAndVerifyClientCert`"
            ),
        };
        let server = builder
            .with_single_cert(certificates(&chain, "cert_file")?, key)
            .context("cert_file and key_file must be a certificate and its own key")?;
        Ok(Some(Tls {
            server: server.into(),
            allowed_names,
        }))
    }

    /// As in Go, the suites of TLS 1.3 cannot be chosen.
    fn provider(&self) -> Result<CryptoProvider> {
        #[expect(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and builds against glibc 2.17 in seconds"
        )]
        let mut provider = ring::default_provider();
        if let Some(names) = self
            .cipher_suites
            .as_ref()
            .filter(|names| !names.is_empty())
        {
            ensure!(
                names.iter().all(|name| name.starts_with("TLS_")),
                "write cipher_suites like TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
            );
            provider.cipher_suites.retain(|suite| {
                suite.tls13().is_some()
                    || names
                        .iter()
                        .any(|name| suite.suite().as_str() == Some(name))
            });
        }
        if let Some(curves) = self
            .curve_preferences
            .as_ref()
            .filter(|curves| !curves.is_empty())
        {
            let group = |curve: &Curve| match curve {
                Curve::P256 => NamedGroup::secp256r1,
                Curve::P384 => NamedGroup::secp384r1,
                Curve::P521 => NamedGroup::secp521r1,
                Curve::X25519 => NamedGroup::X25519,
            };
            provider
                .kx_groups
                .retain(|offered| curves.iter().any(|curve| group(curve) == offered.name()));
        }
        Ok(provider)
    }
}

pub fn read_small(path: &Path) -> Result<String> {
    let metadata = path
        .metadata()
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        metadata.is_file() && metadata.len() <= MAX_BYTES,
        "{} must be a file of at most 1 MiB",
        path.display()
    );
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8 text", path.display()))
}

fn unmarked(pem: &str) -> &[u8] {
    pem.trim_start_matches('\u{feff}').as_bytes()
}

fn certificates(pem: &str, key: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(unmarked(pem)).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .with_context(|| format!("{key} has no certificate: give one in PEM"))
}
