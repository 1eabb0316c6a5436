//! `/metrics` and `/healthz`. Neither waits for the engine.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use super::guard::{ConfigFile, Guard};
use super::handle::EngineHandle;
use crate::config::WebConfig;
use crate::observation::Seconds;
use crate::{clock, metrics};

const ENGINE_STUCK_AFTER: Seconds = 30.0;
/// Beyond this the oldest is dropped, so that idle connections cannot lock a scraper out.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEADER_BYTES: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";

/// The text of one snapshot, which all its scrapes share.
type Cache = std::sync::Mutex<Option<(Seconds, Bytes)>>;

struct Server {
    engine: EngineHandle,
    cache: Cache,
    guard: Guard,
}

pub async fn serve(listener: TcpListener, mut file: ConfigFile, engine: EngineHandle) {
    let mut connections = std::collections::VecDeque::<JoinHandle<_>>::new();
    let server = Arc::new(Server {
        engine,
        cache: Cache::default(),
        guard: Guard::default(),
    });
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front().inspect(|oldest| oldest.abort());
        }
        if let Some(config) = file.current() {
            connections.push_back(tokio::spawn(tokio::time::timeout(
                3 * PATIENCE,
                greet(stream, config, server.clone()),
            )));
        }
    }
}

async fn greet(stream: TcpStream, config: Arc<WebConfig>, server: Arc<Server>) {
    let Some(tls) = &config.tls else {
        return converse(stream, &config, &server).await;
    };
    if let Ok(stream) = TlsAcceptor::from(tls.server.clone()).accept(stream).await
        && tls.allows(
            stream
                .get_ref()
                .1
                .peer_certificates()
                .and_then(<[_]>::first),
        )
    {
        converse(stream, &config, &server).await;
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    config: &WebConfig,
    server: &Server,
) {
    let service = service_fn(|request: Request<_>| async move {
        let mut response = match server.guard.refusal(config, request.headers()).await {
            Some(status) => Response::builder()
                .status(status)
                .header(header::WWW_AUTHENTICATE, "Basic")
                .body(format!("{status}\n").into()),
            None => respond(&request, &server.engine, &server.cache),
        }?;
        response.headers_mut().extend(config.headers.clone());
        hyper::http::Result::Ok(response)
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false);
    // A client that goes away is its own concern.
    let _ = builder
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

fn respond<B>(
    request: &Request<B>,
    engine: &EngineHandle,
    cache: &Cache,
) -> hyper::http::Result<Response<Full<Bytes>>> {
    let (status, kind, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET\n".into())
        }
        "/metrics" => match scrape(engine, cache) {
            Ok(text) => (StatusCode::OK, prometheus::TEXT_FORMAT, text),
            Err(error) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                TEXT,
                error.to_string().into(),
            ),
        },
        "/healthz" => match clock::now() - engine.snapshot().taken {
            ..ENGINE_STUCK_AFTER => (StatusCode::OK, TEXT, "ok\n".into()),
            silent => (
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                format!("the engine has been stuck for {silent:.0} s\n").into(),
            ),
        },
        path => (
            if path == "/" {
                StatusCode::OK
            } else {
                StatusCode::NOT_FOUND
            },
            TEXT,
            "leakwatch: see /metrics and /healthz\n".into(),
        ),
    };
    Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .body(Full::new(body))
}

fn scrape(engine: &EngineHandle, cache: &Cache) -> prometheus::Result<Bytes> {
    let (snapshot, mut cached) = (
        engine.snapshot(),
        cache
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner),
    );
    if let Some((_, text)) = cached
        .as_ref()
        .filter(|(taken, _)| *taken == snapshot.taken)
    {
        return Ok(text.clone());
    }
    let text = Bytes::from(metrics::encode(
        &snapshot,
        engine
            .gpus
            .latest()
            .as_ref()
            .map(|reading| &reading.devices[..]),
        &engine.store,
    )?);
    *cached = Some((snapshot.taken, text.clone()));
    Ok(text)
}
