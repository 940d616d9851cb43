//! The Hub's environment variables, read as the `huggingface_hub` client reads them.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use samemodel_base::bytes::open_local;
use samemodel_base::fault::{Code, Fault, Result};
use url::Url;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Not `Debug`, since it holds the token.
pub struct Settings {
    pub endpoint: Url,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// Off on a shared server. The cache may hold what only the token opens, so it is withheld too.
    pub may_sign_in: bool,
    /// `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
    pub withholds_token: bool,
    /// A cached file is used only if it has the hash that the Hub states.
    pub hashes_cache: bool,
    /// For a connection on which nothing moves.
    pub timeout: Duration,
    token: Option<String>,
}

pub fn variable(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

pub fn in_home(path: &Path) -> PathBuf {
    env::home_dir().unwrap_or_default().join(path)
}

pub fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    Some(path.strip_prefix("~").map_or(path.clone(), in_home))
}

fn find_token(home: &Path) -> Result<Option<String>> {
    let file = path_variable(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
    let saved = || Some(open_local(&file).ok()?.read_text().ok()?.trim().to_owned());
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved).filter(|token| !token.is_empty());
    if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        let message = "The Hugging Face token holds a character that no token has. Check HF_TOKEN and the token file.";
        return Err(Fault::error(Code::BadToken, message));
    }
    Ok(token)
}

impl Settings {
    pub fn from_environment(use_token: bool) -> Result<Self> {
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let caches = || path_variable(&["XDG_CACHE_HOME"]).unwrap_or_else(|| in_home(Path::new(".cache")));
        let home = path_variable(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"));
        let is_on = |value: String| ["1", "ON", "YES", "TRUE"].iter().any(|word| value.eq_ignore_ascii_case(word));
        let withholds_token = variable(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]).is_some_and(is_on);
        let seconds = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse::<u32>().ok());
        Ok(Self {
            endpoint: endpoint
                .ok_or_else(|| Fault::error(Code::Usage, "HF_ENDPOINT must begin with https:// or http://."))?,
            cache: path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            is_offline: variable(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).is_some_and(is_on),
            timeout: seconds.filter(|&it| it > 0).map_or(DEFAULT_TIMEOUT, |it| Duration::from_secs(it.into())),
            may_sign_in: use_token,
            withholds_token,
            hashes_cache: true,
            token: if use_token && !withholds_token { find_token(&home)? } else { None },
        })
    }

    pub fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// Whether it is one of the addresses whose calls the Hub counts. A renamed repository's leads to another.
    pub fn is_resolver(&self, url: &Url) -> bool {
        self.is_hub(url) && url.path().contains("/resolve/")
    }

    /// The only way to the token.
    pub fn token_for(&self, url: &Url) -> Option<&str> {
        self.token.as_deref().filter(|_| self.is_hub(url))
    }

    /// For text from a server, which may quote the request.
    pub fn redact(&self, text: &str) -> String {
        self.token.as_ref().map_or_else(|| text.to_owned(), |token| text.replace(token, "(the token)"))
    }
}
