//! Temporary keys from a container's agent or from single sign-on, which are renewed before they expire.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use samemodel_base::bytes::open_local;
use samemodel_base::fault::{Code, Fault, Result};
use serde_json::Value;
use url::Url;

use crate::buckets::transport::Transport;
use crate::http::in_home;

const MARGIN: SignedDuration = SignedDuration::from_mins(2);

/// Not `Debug`, since it may hold a token.
#[derive(Clone, PartialEq)]
pub enum Issuer {
    Container {
        url: Url,
        token: Option<String>,
        token_file: Option<PathBuf>,
    },
    /// `session` is the name under which `aws sso login` cached its token.
    SingleSignOn {
        url: Url,
        session: String,
    },
}

struct Keys {
    credential: Arc<AwsCredential>,
    expiry: Timestamp,
}

pub struct Issued {
    issuer: Issuer,
    transport: Transport,
    keys: Mutex<Keys>,
}

impl Issued {
    pub fn fetch(issuer: Issuer, transport: Transport) -> Result<Self> {
        Ok(Self { keys: issuer.ask(&transport)?.into(), issuer, transport })
    }
}

impl Issuer {
    fn ask(&self, transport: &Transport) -> Result<Keys> {
        let (keys, problem) = match self {
            Self::Container { url, token, token_file } => {
                let saved = token_file.as_deref().map(|path| open_local(path)?.read_text()).transpose()?;
                let header = saved.as_ref().or(token.as_ref()).map(|token| ("Authorization", token.trim()));
                let keys = |it: Value| {
                    let expiry = it["Expiration"].as_str().map_or(Some(Timestamp::MAX), |text| text.parse().ok());
                    Keys::of(&it, ["AccessKeyId", "SecretAccessKey", "Token"], expiry?)
                };
                (
                    get(transport, url, header).and_then(keys),
                    "The container's agent gave no AWS credentials. Check its role.",
                )
            }
            Self::SingleSignOn { url, session } => {
                let answer = |token: String| get(transport, url, Some(("x-amz-sso_bearer_token", &token)));
                let keys = |it: Value| {
                    let expiry = Timestamp::from_millisecond(it["roleCredentials"]["expiration"].as_i64()?).ok()?;
                    Keys::of(&it["roleCredentials"], ["accessKeyId", "secretAccessKey", "sessionToken"], expiry)
                };
                let problem = "The AWS profile's single sign-on gave no credentials. Run `aws sso login`.";
                (cached_token(session).and_then(answer).and_then(keys), problem)
            }
        };
        keys.ok_or_else(|| Fault::error(Code::NoCredentials, problem))
    }
}

fn cached_token(session: &str) -> Option<String> {
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, session.as_bytes());
    let name = format!(".aws/sso/cache/{:02x}.json", hash.as_ref().iter().format(""));
    let cached: Value = serde_json::from_str(&open_local(&in_home(name.as_ref())).ok()?.read_text().ok()?).ok()?;
    cached["accessToken"].as_str().map(str::to_owned)
}

fn get(transport: &Transport, url: &Url, header: Option<(&str, &str)>) -> Option<Value> {
    let request =
        header.into_iter().fold(transport.agent(url).get(url.as_str()), |it, (name, value)| it.header(name, value));
    let response = request.call().ok().filter(|response| response.status().is_success())?;
    serde_json::from_slice(&response.into_body().read_to_vec().ok()?).ok()
}

impl Keys {
    fn of(answer: &Value, names: [&str; 3], expiry: Timestamp) -> Option<Self> {
        // The library takes it for granted that these fit in a header.
        let is_plain = |text: &&str| text.bytes().all(|byte| byte.is_ascii_graphic());
        let [key_id, secret_key, token] = names.map(|name| answer[name].as_str().filter(is_plain).map(str::to_owned));
        Some(Self { credential: Arc::new(AwsCredential { key_id: key_id?, secret_key: secret_key?, token }), expiry })
    }
}

impl fmt::Debug for Issued {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Issued")
    }
}

#[async_trait]
impl CredentialProvider for Issued {
    type Credential = AwsCredential;

    /// Where renewing fails, the old keys are used until the store denies them.
    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut keys = self.keys.lock().unwrap_or_else(PoisonError::into_inner);
        if Timestamp::now().duration_until(keys.expiry) < MARGIN
            && let Ok(renewed) = self.issuer.ask(&self.transport)
        {
            *keys = renewed;
        }
        Ok(keys.credential.clone())
    }
}
