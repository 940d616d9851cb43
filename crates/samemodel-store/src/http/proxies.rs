//! Which proxy serves an address, by the variables that the `huggingface_hub` client reads.

use std::env;
use std::net::IpAddr;

use samemodel_base::fault::{Code, Fault, Result};
use ureq::Proxy;
use url::{Host, Url};

pub struct Proxies {
    pub http: Option<Proxy>,
    pub https: Option<Proxy>,
    exceptions: Vec<String>,
}

impl Proxies {
    pub fn from_environment() -> Result<Self> {
        // The name in lower case wins, even where it is empty.
        let variable = |name: &str| env::var(name.to_lowercase()).or_else(|_| env::var(name)).ok();
        Self::new(|name| variable(name).filter(|value| !value.trim().is_empty()))
    }

    fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let proxy = |own: &'static str| {
            let found = [own, "ALL_PROXY"].into_iter().find_map(|name| Some((name, variable(name)?)));
            // The address may hold a password.
            let wrong = |name| Fault::error(Code::Usage, format!("{name} is not the address of a proxy."));
            found.map(|(name, address)| Proxy::new(address.trim()).map_err(|_| wrong(name))).transpose()
        };
        let exceptions = variable("NO_PROXY").unwrap_or_default().to_lowercase();
        let exceptions = exceptions.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect();
        Ok(Self { http: proxy("HTTP_PROXY")?, https: proxy("HTTPS_PROXY")?, exceptions })
    }

    pub fn exempts(&self, url: &Url) -> bool {
        self.exceptions.iter().any(|exception| exception == "*" || matches(exception, url) == Some(true))
    }
}

/// `example.com` stands for its subdomains too, and `.example.com` only for those. With a scheme, a name is exact.
fn matches(exception: &str, url: &Url) -> Option<bool> {
    let (scheme, rest) = exception.split_once("://").map_or((None, exception), |(scheme, rest)| (Some(scheme), rest));
    if scheme.is_some_and(|scheme| scheme != "all" && scheme != url.scheme()) {
        return Some(false);
    }
    let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let (name, port) = match name.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port.parse().ok()?)),
        _ => (name, None),
    };
    let is_host = match (name.trim_matches(['[', ']']).parse::<IpAddr>(), url.host()?) {
        (Ok(IpAddr::V4(network)), Host::Ipv4(host)) => {
            is_in((network.to_bits() ^ host.to_bits()).leading_zeros(), prefix, 32)?
        }
        (Ok(IpAddr::V6(network)), Host::Ipv6(host)) => {
            is_in((network.to_bits() ^ host.to_bits()).leading_zeros(), prefix, 128)?
        }
        (Ok(_), _) => false,
        (Err(_), _) => {
            let (host, domain) = (url.host_str()?, name.trim_start_matches('*'));
            let is_exact = name == "localhost" || scheme.is_some() && name == domain;
            let below = host.strip_suffix(domain).filter(|_| !is_exact);
            host == domain || below.is_some_and(|it| it.ends_with('.') || domain.starts_with('.'))
        }
    };
    Some(is_host && port.is_none_or(|port| url.port_or_known_default() == Some(port)))
}

fn is_in(shared_bits: u32, prefix: &str, all: u32) -> Option<bool> {
    Some(shared_bits >= if prefix.is_empty() { all } else { prefix.parse().ok()? })
}
