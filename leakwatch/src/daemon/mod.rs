//! `leakwatch daemon`: the engine on one thread, and tokio serving what it knows.

mod guard;
mod handle;
mod http;
pub mod queries;
mod socket;

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

pub use self::handle::EngineHandle;
use self::socket::QuerySocket;
use crate::config::Settings;
use crate::probes::ProbeError;

pub fn run(settings: Settings) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        bail!(ProbeError::NotRoot);
    }
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(serve(settings))
}

async fn serve(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let mut web_config = guard::ConfigFile::open(settings.web_config.clone())?;
    let scheme = if web_config
        .current()
        .is_some_and(|config| config.tls.is_some())
    {
        "https"
    } else {
        "http"
    };
    let socket = QuerySocket::bind(&settings.socket)?;
    let web = listen(&settings.listen_address).await?;
    let (engine, mut stopped) = EngineHandle::start(&settings)?;
    for (family, status) in &engine.snapshot().probes {
        status
            .as_ref()
            .err()
            .inspect(|cause| log::warn!("the {} probes are not attached: {cause}", family.name()));
    }
    log::info!(
        "serving metrics on {scheme}://{}/metrics and queries on {}",
        web.local_addr()?,
        settings.socket.display()
    );
    tokio::select! {
        () = http::serve(web, web_config, engine.clone()) => {}
        () = socket.serve(engine.clone()) => {}
        _ = &mut stopped => bail!("the engine stopped unexpectedly: please report the message above"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    log::info!("shutting down");
    engine.stop();
    let _ = tokio::time::timeout(Duration::from_secs(30), stopped).await;
    // Lets the last reports reach those who wait for them.
    tokio::time::sleep(Duration::from_millis(100)).await;
    Ok(())
}

async fn listen(address: &str) -> Result<TcpListener> {
    // ":9847" is how other exporters are told to listen everywhere.
    let full = if address.starts_with(':') {
        format!("0.0.0.0{address}")
    } else {
        address.to_owned()
    };
    TcpListener::bind(full).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use: stop what listens there, or choose another --web.listen-address")
        }
        _ => anyhow!(
            "cannot listen on {address}: {error}. Give --web.listen-address as HOST:PORT, with an address of this host"
        ),
    })
}
