//! The addresses that the server answers. Those under `/api` are promised; docs/web.md lists them.

use std::sync::Arc;

use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::{Html, IntoResponse};
use axum::routing::{MethodRouter, any, get, post};
use axum::{Json, Router, middleware};

use super::guard::{self, Hosts};
use super::jobs::{JobStatus, Jobs};
use super::refusal::Refusal;
use super::request::JobRequest;

const MOST_BODY_BYTES: usize = 16 << 10;

/// A report holds a stranger's text, so it runs in an origin of its own, from which the API is out of reach.
const REPORT_POLICY: &str = "sandbox allow-scripts; frame-ancestors 'self'";

type Shared = State<Arc<Jobs>>;
type Answer<T> = Result<T, Refusal>;

pub fn router(jobs: Arc<Jobs>, hosts: Hosts) -> Router {
    Router::new()
        .route("/", file("text/html", include_str!("page/form.html")))
        .route("/jobs/{id}", file("text/html", include_str!("page/job.html")))
        .route("/jobs/{id}/report.html", get(html_report))
        .route("/jobs/{id}/report.md", get(markdown_report))
        .route("/style.css", file("text/css", include_str!("page/style.css")))
        .route("/api.js", file("text/javascript", include_str!("page/api.js")))
        .route("/form.js", file("text/javascript", include_str!("page/form.js")))
        .route("/job.js", file("text/javascript", include_str!("page/job.js")))
        .route("/api/jobs", post(submit))
        .route("/api/jobs/{id}", get(status).delete(cancel))
        .route("/api/jobs/{id}/report", get(json_report))
        .route("/api/{*rest}", any(async || Refusal::new(StatusCode::NOT_FOUND, "There is no such call.")))
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, "There is no such page.").into_page())
        .method_not_allowed_fallback(async || Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "Use another method here."))
        .layer(DefaultBodyLimit::max(MOST_BODY_BYTES))
        .layer(middleware::from_fn_with_state(Arc::new(hosts), guard::protect))
        .with_state(jobs)
}

fn file(media_type: &'static str, text: &'static str) -> MethodRouter<Arc<Jobs>> {
    get(async move || ([(CONTENT_TYPE, format!("{media_type}; charset=utf-8"))], text))
}

async fn submit(State(jobs): Shared, body: Result<Json<JobRequest>, JsonRejection>) -> Answer<impl IntoResponse> {
    let Json(request) = body?;
    Ok((StatusCode::ACCEPTED, Json(jobs.submit(request)?)))
}

async fn status(State(jobs): Shared, Path(id): Path<String>) -> Answer<Json<JobStatus>> {
    jobs.status(&id).map(Json)
}

async fn cancel(State(jobs): Shared, Path(id): Path<String>) -> Answer<Json<JobStatus>> {
    jobs.cancel(&id).map(Json)
}

async fn json_report(State(jobs): Shared, Path(id): Path<String>) -> Answer<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, "application/json")], jobs.report(&id)?.json))
}

async fn html_report(State(jobs): Shared, Path(id): Path<String>) -> impl IntoResponse {
    jobs.report(&id).map(|it| ([(CONTENT_SECURITY_POLICY, REPORT_POLICY)], Html(it.html))).map_err(Refusal::into_page)
}

/// As plain text, which browsers show for copying.
async fn markdown_report(State(jobs): Shared, Path(id): Path<String>) -> impl IntoResponse {
    jobs.report(&id).map(|it| ([(CONTENT_TYPE, "text/plain; charset=utf-8")], it.markdown)).map_err(Refusal::into_page)
}
