//! What each query asks of the engine, and what a user other than root may ask for.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::api::{Answer, Query};
use crate::engine::{self, Engine, EngineError, Inspection, Question};
use crate::observation::{ROOT, Seconds, Uid};
use crate::units;

/// So that an inspection's place is not held for ever.
const MAX_USER_SECONDS: Seconds = 3600.0;

#[derive(Clone, Copy)]
pub struct Terms {
    pub min_growth: u64,
    pub max_user_budget: f64,
}

pub struct Request {
    pub viewer: Uid,
    pub query: Query,
    pub finish_early: Arc<AtomicBool>,
    pub reply: tokio::sync::mpsc::Sender<Answer>,
}

pub fn answer(engine: &mut Engine, request: Request, terms: Terms, own_code: &[PathBuf]) {
    let reply = request.reply.clone();
    let answer = carry_out(engine, request, terms, own_code).unwrap_or_else(|error| match error {
        EngineError::OutOfScope(_) => Some(Answer::OutOfScope),
        error => Some(Answer::Error(error.to_string())),
    });
    if let Some(answer) = answer {
        // The client may have hung up.
        let _ = reply.try_send(answer);
    }
}

/// `None` if the answer comes later.
fn carry_out(
    engine: &mut Engine,
    request: Request,
    terms: Terms,
    own_code: &[PathBuf],
) -> Result<Option<Answer>, EngineError> {
    let Request {
        viewer,
        query,
        finish_early,
        reply,
    } = request;
    let for_look = reply.clone();
    let deliver = Box::new(move |report| drop(reply.try_send(Answer::Report(Box::new(report)))));
    Ok(Some(match query {
        Query::Ping => Answer::Pong {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
        },
        Query::Explain {
            pid,
            own_code: declared,
        } => {
            let answer = |outcome| match outcome {
                Ok(holdings) => Answer::Holdings(Box::new(holdings)),
                Err(cause) => Answer::Error(format!("the look failed: {cause}")),
            };
            engine.explain(
                pid,
                viewer,
                [own_code, &declared].concat(),
                Box::new(move |outcome| drop(for_look.try_send(answer(outcome)))),
            )?;
            return Ok(None);
        }
        Query::Jobs => Answer::Jobs(engine.summaries(viewer)),
        Query::Saved { .. } => Answer::Error("saved reports are not the engine's to give".into()),
        Query::Inspect {
            pid,
            seconds: None,
            since_unix_seconds,
            min_growth,
            ..
        } => {
            engine.ask(Question {
                pid,
                viewer,
                since_unix: since_unix_seconds,
                min_growth,
                deliver,
            })?;
            return Ok(None);
        }
        Query::Inspect {
            pid,
            seconds: Some(seconds),
            budget,
            min_growth,
            own_code: declared,
            ..
        } => {
            let budget = budget.unwrap_or(crate::api::DEFAULT_BUDGET.min(if viewer == ROOT {
                1.0
            } else {
                terms.max_user_budget
            }));
            if let Some(refusal) = refusal(viewer, seconds, budget, terms) {
                return Ok(Some(Answer::Error(refusal)));
            }
            let terms = engine::Terms {
                viewer,
                budget,
                min_growth: min_growth.unwrap_or(terms.min_growth),
                seconds: Some(seconds),
                is_awaited: true,
                is_from_start: false,
                warm_up: 0.0,
                own_code: [own_code, &declared].concat(),
            };
            engine.inspect(Inspection {
                pid,
                terms,
                recording: None,
                finish_early,
                progress: None,
                deliver,
            })?;
            return Ok(None);
        }
    }))
}

pub fn refusal(viewer: Uid, seconds: Seconds, budget: f64, terms: Terms) -> Option<String> {
    if !(budget > 0.0 && budget <= 1.0 && seconds > 0.0) {
        Some("the time must be above zero, and the budget above 0% and up to 100%".into())
    } else if viewer != ROOT && budget > terms.max_user_budget {
        Some(format!(
            "this daemon allows a budget of at most {}%: lower --budget, or use sudo",
            terms.max_user_budget * 100.0
        ))
    } else if viewer != ROOT && seconds > MAX_USER_SECONDS {
        Some(format!(
            "only root may observe for more than {}: lower --for",
            units::duration(MAX_USER_SECONDS)
        ))
    } else {
        None
    }
}
