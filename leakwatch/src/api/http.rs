//! `/metrics` and `/healthz`. Neither waits for the engine.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::daemon::EngineHandle;
use crate::gpu::GpuMonitor;
use crate::observation::Seconds;
use crate::{clock, metrics};

const ENGINE_STUCK_AFTER: Seconds = 30.0;

pub fn router(engine: EngineHandle, gpus: GpuMonitor) -> Router {
    let index = async || "leakwatch: see /metrics and /healthz\n";
    Router::new()
        .route("/", get(index))
        .route("/metrics", get(scrape))
        .route("/healthz", get(health))
        .with_state((engine, gpus))
}

async fn scrape(State((engine, gpus)): State<(EngineHandle, GpuMonitor)>) -> Response {
    match metrics::encode(&engine.snapshot(), gpus.latest().as_deref()) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn health(State((engine, _)): State<(EngineHandle, GpuMonitor)>) -> (StatusCode, String) {
    match clock::now() - engine.snapshot().taken {
        ..ENGINE_STUCK_AFTER => (StatusCode::OK, "ok\n".into()),
        silent => (StatusCode::SERVICE_UNAVAILABLE, format!("the engine has been stuck for {silent:.0} s\n")),
    }
}
