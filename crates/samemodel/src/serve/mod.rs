//! `samemodel serve`: `pr` and `compare` for models on the Hub, as a web page and a JSON API.

mod connections;
mod guard;
mod hub_name;
mod jobs;
mod refusal;
mod request;
mod routes;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::net::TcpListener;

use crate::output::NO_VERDICT;
use guard::Hosts;
use jobs::Jobs;

/// Where to listen, and for whom.
#[derive(clap::Args, Debug)]
pub struct ServeArguments {
    /// The address to listen on
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 7860)]
    port: u16,
    /// Also answer to this host name, as behind a proxy; repeatable
    #[arg(long, value_name = "NAME", value_parser = guard::parse_host_name)]
    allow_host: Vec<String>,
    /// Use your Hugging Face token even when other machines can reach the page
    #[arg(long)]
    share_token: bool,
}

/// Serves until the process is stopped, or says why it cannot.
pub fn run(arguments: ServeArguments) -> u8 {
    let Err(error) = listen(arguments) else { return 0 };
    writeln!(io::stderr(), "samemodel: {error}").ok();
    NO_VERDICT
}

fn listen(arguments: ServeArguments) -> io::Result<()> {
    let address = SocketAddr::new(arguments.host, arguments.port);
    let hosts = Hosts::new(arguments.host, arguments.allow_host);
    let use_token = hosts.is_private() || arguments.share_token;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind(address)).map_err(|error| {
        io::Error::new(error.kind(), format!("Cannot listen on {address}: {error}. Choose another --host or --port."))
    })?;

    writeln!(io::stdout(), "Serving on http://{}", listener.local_addr()?)?;
    if !hosts.is_private() {
        let notice = match use_token {
            true => "Anyone who can reach this page can check every repository that your token can read.",
            false => "Others can reach this page, so your Hugging Face token is not used. --share-token changes that.",
        };
        writeln!(io::stderr(), "{notice}")?;
    }

    let router = routes::router(Jobs::start(use_token)?, hosts);
    runtime.block_on(connections::accept(listener, router));
    Ok(())
}
