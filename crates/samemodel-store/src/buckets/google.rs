//! Google Cloud Storage, with credentials found as Google's own libraries find them.

use std::env;

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};
use samemodel_base::fault::{Code, Fault, Result};
use ureq::tls::RootCerts;

use super::client::{Access, USUAL_ATTEMPTS, Waiter, retries};
use super::transport::Transport;
use crate::http::{in_home, path_variable, variable};

const SIGN_IN: &str = "No credentials were found. Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth \
                       application-default login`";
const DENIED: &str = "Check that the credentials are current, and allow storage.objects.get and storage.objects.list";

pub fn connect(bucket: &str, waiter: &Waiter) -> Result<Access> {
    let mut builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(bucket)
        .with_retry(retries(USUAL_ATTEMPTS))
        .with_http_connector(Transport::new(RootCerts::PlatformVerifier, &waiter.progress)?);
    let emulator = variable(&["STORAGE_EMULATOR_HOST"]);
    if let Some(host) = &emulator {
        let scheme = if host.contains("://") { "" } else { "http://" };
        builder = builder.with_base_url(&format!("{scheme}{}", host.trim_end_matches('/')));
    }
    // The library's message may quote a file of secrets.
    let build = |builder: GoogleCloudStorageBuilder| {
        builder.build().map_err(|_| Fault::error(Code::Usage, "Google's credentials cannot be read. Sign in again."))
    };
    let keys = [Key::ServiceAccount, Key::ServiceAccountKey, Key::ApplicationCredentials, Key::BearerToken];
    let configs = path_variable(&["APPDATA"]).filter(|_| cfg!(windows)).unwrap_or_else(|| in_home(".config".as_ref()));
    let has_keys = keys.iter().any(|key| builder.get_config_value(key).is_some())
        || configs.join("gcloud/application_default_credentials.json").exists();
    let may_ask_machine = emulator.is_none() && env::var_os("NO_GCE_CHECK").is_none();
    let is_anonymous = builder.get_config_value(&Key::SkipSignature).is_some_and(|it| it == "true")
        || !(has_keys || may_ask_machine && waiter.finds_role(build(builder.clone())?.credentials().get_credential()));
    let store = Box::new(build(builder.with_skip_signature(is_anonymous))?);
    Ok(Access { store, advice: if is_anonymous { SIGN_IN } else { DENIED }, is_anonymous })
}
