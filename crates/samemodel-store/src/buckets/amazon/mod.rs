//! Amazon S3, and the stores that imitate it.

mod issued;
mod profile;
mod settings;

use std::sync::Arc;

use itertools::Itertools;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use samemodel_base::bytes::open_local;
use samemodel_base::fault::{Code, Fault, Result};
use ureq::tls::{PemItem, RootCerts, parse_pem};

use self::issued::Issued;
use self::settings::{Credentials, Settings, is_region};
use super::client::{Access, Waiter, retries};
use super::transport::Transport;

const SIGN_IN: &str = "No AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";
const DENIED: &str = "Check that the credentials are current, and allow s3:GetObject and s3:ListBucket";

pub struct Account {
    settings: Settings,
    transport: Transport,
    issued: Option<Arc<Issued>>,
}

impl Account {
    pub fn from_environment(waiter: &Waiter) -> Result<Self> {
        let settings = Settings::from_environment()?;
        let transport = Transport::new(roots(&settings)?, &waiter.progress)?;
        let issued = match &settings.credentials {
            Credentials::Issued(issuer) => Some(Arc::new(Issued::fetch(issuer.clone(), transport.clone())?)),
            _ => None,
        };
        let mut account = Self { settings, transport, issued };
        if account.settings.credentials == Credentials::OfMachine
            && !waiter.finds_role(account.store("any")?.credentials().get_credential())
        {
            account.settings.credentials = Credentials::Anonymous;
        }
        Ok(account)
    }

    pub fn connect(&self, bucket: &str) -> Result<Access> {
        let is_anonymous = self.settings.credentials == Credentials::Anonymous;
        Ok(Access {
            store: Box::new(self.store(bucket)?),
            advice: if is_anonymous { SIGN_IN } else { DENIED },
            is_anonymous,
        })
    }

    /// Whether a refusal has named another region, which is then used.
    pub fn moves_to_stated_region(&mut self) -> bool {
        let stated = self.transport.region().filter(|&region| region != self.settings.region && is_region(region));
        stated.map(|region| region.clone_into(&mut self.settings.region)).is_some()
    }

    fn store(&self, bucket: &str) -> Result<AmazonS3> {
        let Settings { values, credentials, region, attempts, .. } = &self.settings;
        let builder =
            values.iter().fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(*key, value));
        let (endpoint, is_virtual) = self.settings.endpoint_of(bucket);
        let builder = builder
            .with_bucket_name(bucket)
            .with_region(region)
            .with_virtual_hosted_style_request(is_virtual)
            .with_skip_signature(*credentials == Credentials::Anonymous)
            .with_retry(retries(*attempts))
            .with_http_connector(self.transport.clone());
        let builder = endpoint.into_iter().fold(builder, |builder, url| builder.with_config(Key::S3Endpoint, url));
        let builder = self.issued.iter().fold(builder, |builder, issued| builder.with_credentials(issued.clone()));
        builder.build().map_err(|error| Fault::error(Code::Usage, format!("The AWS settings are wrong: {error}.")))
    }
}

fn roots(settings: &Settings) -> Result<RootCerts> {
    let Some(path) = &settings.ca_bundle else { return Ok(RootCerts::PlatformVerifier) };
    let file = open_local(path)?;
    let text = file.read_text()?;
    let certificate = |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
    let certificates =
        Some(parse_pem(text.as_bytes()).filter_map(certificate).collect_vec()).filter(|it| !it.is_empty());
    certificates
        .map(RootCerts::from)
        .ok_or_else(|| Fault::unsupported(file.name(), "these are not certificates in PEM."))
}
