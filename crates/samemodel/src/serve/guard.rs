//! Keeps other web sites from using the server through a visitor's browser.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::refusal::Refusal;

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    frame-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The names under which the server may be called.
pub struct Hosts {
    on_loopback: bool,
    names: Vec<String>,
}

impl Hosts {
    pub fn new(address: IpAddr, names: Vec<String>) -> Self {
        Self { on_loopback: address.is_loopback(), names }
    }

    /// Whether only this machine is meant to call. A further name means that a proxy lets others in.
    pub fn is_private(&self) -> bool {
        self.on_loopback && self.names.is_empty()
    }

    /// A stranger can point a name of their own at this machine, but not an IP address or `localhost`.
    /// The port is free, since tunnels and containers change it.
    fn admits(&self, host: &str) -> bool {
        let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else { return false };
        let name = authority.host().to_ascii_lowercase();
        match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) if address.is_loopback() || !self.on_loopback => true,
            _ => name == "localhost" || self.names.contains(&name),
        }
    }

    fn check(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        if !self.admits(host) {
            let reason = "This server does not answer to that host name. Start it with --allow-host NAME to add one.";
            return Err(Refusal::new(StatusCode::FORBIDDEN, reason));
        }
        let is_own =
            |origin: &HeaderValue| ["http", "https"].iter().any(|scheme| *origin == format!("{scheme}://{host}"));
        if !headers.get_all(header::ORIGIN).iter().all(is_own) {
            return Err(Refusal::new(StatusCode::FORBIDDEN, "This server takes no requests from other web sites."));
        }
        Ok(())
    }
}

/// Reads the value of `--allow-host`.
pub fn parse_host_name(text: &str) -> Result<String, &'static str> {
    match text.parse::<Authority>() {
        Ok(authority) if authority.host() == text => Ok(text.to_ascii_lowercase()),
        _ => Err("give a host name alone, without a scheme or a port"),
    }
}

/// Stands before every route.
pub async fn protect(State(hosts): State<Arc<Hosts>>, request: Request, next: Next) -> Response {
    let mut response = match hosts.check(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_loopback_any_address_is_admitted_but_no_unknown_name() {
        let hosts = Hosts::new([0, 0, 0, 0].into(), Vec::new());
        assert!(!hosts.is_private());
        assert!(hosts.admits("192.0.2.7:7860") && hosts.admits("[2001:db8::1]") && hosts.admits("localhost:80"));
        assert!(!hosts.admits("elsewhere.example") && !hosts.admits("192.0.2.7.example") && !hosts.admits(""));
    }
}
