//! Accepts connections, with the bounds on their number and age that `axum::serve` lacks.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

const MOST_CONNECTIONS: usize = 128;
const HEADER_TIME: Duration = Duration::from_secs(10);
/// Long enough to send a large report over a slow link. A connection carries one request.
const CONNECTION_TIME: Duration = Duration::from_secs(300);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub async fn accept(listener: TcpListener, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).keep_alive(false);
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // A lack of file descriptors or an aborted handshake; both pass.
            sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        let connection = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            // A connection that fails concerns only its own client.
            let _ = timeout(CONNECTION_TIME, connection).await;
            drop(place);
        });
    }
}
