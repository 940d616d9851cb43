//! Azure Blob Storage. The address names a container, and the environment its account.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};
use samemodel_base::fault::{Code, Fault, Result};
use ureq::tls::RootCerts;

use super::client::{Access, USUAL_ATTEMPTS, Waiter, retries};
use super::transport::Transport;
use crate::http::variable;

const SIGN_IN: &str = "No credentials were found. Set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or \
                       AZURE_STORAGE_SAS_TOKEN";
const DENIED: &str = "Check that the credentials are current, and may read and list the container";
/// The names that Azure's command line and a connection string have for each setting.
const SPELLINGS: [(Key, &str, &str); 4] = [
    (Key::AccountName, "AZURE_STORAGE_ACCOUNT", "AccountName"),
    (Key::AccessKey, "AZURE_STORAGE_KEY", "AccountKey"),
    (Key::SasKey, "AZURE_STORAGE_SAS_TOKEN", "SharedAccessSignature"),
    (Key::Endpoint, "AZURE_STORAGE_SERVICE_ENDPOINT", "BlobEndpoint"),
];
const CREDENTIALS: [Key; 7] =
    [Key::AccessKey, Key::SasKey, Key::Token, Key::ClientId, Key::MsiEndpoint, Key::MsiResourceId, Key::CredentialType];

pub fn connect(container: &str, waiter: &Waiter) -> Result<Access> {
    let connection = variable(&["AZURE_STORAGE_CONNECTION_STRING"]).unwrap_or_default();
    let field = |name| connection.split(';').find_map(|part| part.trim().strip_prefix(name)?.strip_prefix('='));
    let mut builder = MicrosoftAzureBuilder::from_env();
    if let Some((account, suffix)) = field("AccountName").zip(field("EndpointSuffix")) {
        builder = builder.with_endpoint(format!("https://{account}.blob.{suffix}"));
    }
    for (key, own, in_connection) in SPELLINGS {
        if let Some(value) = field(in_connection).map(str::to_owned).or_else(|| variable(&[own])) {
            builder = builder.with_config(key, value);
        }
    }
    if builder.get_config_value(&Key::AccountName).is_none() {
        let message =
            "An az:// address needs its account. Set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING.";
        return Err(Fault::error(Code::Usage, message));
    }
    let is_on = |key| builder.get_config_value(&key).is_some_and(|it| it == "true");
    let has_keys = is_on(Key::UseAzureCli) || CREDENTIALS.iter().any(|key| builder.get_config_value(key).is_some());
    let is_anonymous = is_on(Key::SkipSignature) || !has_keys;
    let store = builder
        .with_container_name(container)
        .with_skip_signature(is_anonymous)
        .with_retry(retries(USUAL_ATTEMPTS))
        .with_http_connector(Transport::new(RootCerts::PlatformVerifier, &waiter.progress)?)
        .build();
    // The library's message may quote a key.
    let store = store.map_err(|_| Fault::error(Code::Usage, "Azure's key, token or endpoint is malformed."))?;
    Ok(Access { store: Box::new(store), advice: if is_anonymous { SIGN_IN } else { DENIED }, is_anonymous })
}
