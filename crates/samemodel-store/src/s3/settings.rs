//! Credentials, region and endpoint, found as the AWS command line finds them: the environment, then a profile.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use object_store::ClientConfigKey;
use object_store::aws::AmazonS3ConfigKey as Key;
use samemodel_base::bytes::open_local;
use samemodel_base::fault::{Code, Fault, Result};
use url::Url;

use super::profile::Profile;
use crate::http::{in_home, path_variable};

const USUAL_ATTEMPTS: usize = 8;
/// These would have a program run, or another service asked, on the word of a file.
const INDIRECT: [&str; 5] = ["credential_process", "sso_session", "sso_start_url", "login_session", "role_arn"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credentials {
    Anonymous,
    Keys,
    /// Of a web identity, a container or the machine, which a service hands out.
    Role,
}

/// Not `Debug`, since it holds secrets.
pub struct Settings {
    /// Of two for one key, the later counts.
    pub values: Vec<(Key, String)>,
    pub credentials: Credentials,
    pub attempts: usize,
    pub ca_bundle: Option<PathBuf>,
    /// Amazon must be asked where the bucket is.
    pub seeks_region: bool,
}

pub fn no_credentials() -> Fault {
    Fault::error(
        Code::NoCredentials,
        "No AWS credentials were found, and no role could be taken. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
         or AWS_PROFILE. For a public bucket, set AWS_SKIP_SIGNATURE=true.",
    )
}

fn wrong(message: impl Into<String>) -> Fault {
    Fault::error(Code::Usage, message)
}

fn shared_file(variable: &str, usual: &str) -> Result<String> {
    match open_local(&path_variable(&[variable]).unwrap_or_else(|| in_home(usual.as_ref()))) {
        // Pointing at /dev/null is a usual way to have no file.
        Err(fault) if [Code::NotFound, Code::Unsupported].contains(&fault.code) => Ok(String::new()),
        opened => opened?.read_text(),
    }
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let config = shared_file("AWS_CONFIG_FILE", ".aws/config")?;
        Self::resolve(variables, &config, &shared_file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")?)
    }

    fn resolve(variables: impl Iterator<Item = (String, String)>, config: &str, credentials: &str) -> Result<Self> {
        let variables = variables.map(|(name, value)| (name, value.trim().to_owned()));
        let variables = variables.filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty()).collect();
        let mut sources = Sources { variables, profile: Profile::default() };
        let named = sources.variable(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).map(str::to_owned);
        sources.profile = Profile::find(named.as_deref().unwrap_or("default"), config, credentials);
        if let Some(name) = named.filter(|name| !sources.profile.exists && name != "default") {
            return Err(wrong(format!("The AWS profile `{name}` is in neither the config nor the credentials file.")));
        }

        // The library has settings of its own, such as AWS_REQUEST_PAYER.
        let known = |(name, value): (&String, &String)| Some((name.to_ascii_lowercase().parse().ok()?, value.clone()));
        let mut values: Vec<(Key, String)> = sources.variables.iter().filter_map(known).collect();
        let credentials = sources.credentials(&mut values)?;
        let region = sources.either(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region");
        values.extend(region.map(|region| (Key::Region, region.to_owned())));
        let has_endpoint = sources.endpoint(&mut values)?;
        // The library takes it for granted that these fit in a request.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        let is_secret = |key: &Key| matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token);
        if !region.unwrap_or_default().bytes().all(is_plain)
            || values.iter().any(|(key, value)| is_secret(key) && !value.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(wrong("The AWS region or credentials hold a character that none has. Check for a stray one."));
        }
        let attempts = sources.either(&["AWS_MAX_ATTEMPTS"], "max_attempts").and_then(|text| text.parse().ok());
        Ok(Self {
            values,
            credentials,
            attempts: attempts.unwrap_or(USUAL_ATTEMPTS).max(1),
            ca_bundle: sources.either(&["AWS_CA_BUNDLE"], "ca_bundle").map(PathBuf::from),
            seeks_region: region.is_none() && !has_endpoint,
        })
    }
}

struct Sources {
    variables: BTreeMap<String, String>,
    profile: Profile,
}

impl Sources {
    fn variable(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.variables.get(*name)).map(String::as_str)
    }

    fn either(&self, variables: &[&str], key: &str) -> Option<&str> {
        self.variable(variables).or_else(|| self.profile.get(key))
    }

    fn is_on(&self, names: &[&str]) -> bool {
        self.variable(names).is_some_and(|value| ["true", "1", "yes", "on"].contains(&&*value.to_ascii_lowercase()))
    }

    fn credentials(&self, values: &mut Vec<(Key, String)>) -> Result<Credentials> {
        let in_profile = |pairs: &[(Key, &str)]| -> Vec<_> {
            pairs.iter().filter_map(|&(key, name)| Some((key, self.profile.get(name)?.to_owned()))).collect()
        };
        let has = |name| self.variable(&[name]).is_some();
        if self.is_on(&["AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST"]) {
            values.push((Key::SkipSignature, "true".to_owned()));
            return Ok(Credentials::Anonymous);
        }
        if has("AWS_ACCESS_KEY_ID") || has("AWS_SECRET_ACCESS_KEY") {
            return Ok(Credentials::Keys);
        }
        let identity =
            in_profile(&[(Key::WebIdentityTokenFile, "web_identity_token_file"), (Key::RoleArn, "role_arn")]);
        let keys =
            in_profile(&[(Key::AccessKeyId, "aws_access_key_id"), (Key::SecretAccessKey, "aws_secret_access_key")]);
        let indirect = INDIRECT.iter().find(|key| self.profile.get(key).is_some());
        if has("AWS_WEB_IDENTITY_TOKEN_FILE") && has("AWS_ROLE_ARN") && !has("AWS_PROFILE") {
            Ok(Credentials::Role)
        } else if identity.len() == 2 {
            values.extend(identity);
            Ok(Credentials::Role)
        } else if !keys.is_empty() && self.profile.get("role_arn").is_none() {
            values.retain(|(key, _)| *key != Key::Token);
            values.extend([keys, in_profile(&[(Key::Token, "aws_session_token")])].concat());
            Ok(Credentials::Keys)
        } else if let Some(key) = indirect {
            let advice = "Run `eval \"$(aws configure export-credentials --format env)\"` first";
            Err(Fault::error(
                Code::NoCredentials,
                format!("The AWS profile uses {key}, which is not followed. {advice}."),
            ))
        } else if has("AWS_WEB_IDENTITY_TOKEN_FILE") && has("AWS_ROLE_ARN")
            || has("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
            || has("AWS_CONTAINER_CREDENTIALS_FULL_URI") && has("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
            || !self.is_on(&["AWS_EC2_METADATA_DISABLED"])
        {
            let service = self.either(&["AWS_EC2_METADATA_SERVICE_ENDPOINT"], "ec2_metadata_service_endpoint");
            values.extend(service.map(|url| (Key::MetadataEndpoint, url.trim_end_matches('/').to_owned())));
            Ok(Credentials::Role)
        } else {
            Err(no_credentials())
        }
    }

    /// Whether there is one.
    fn endpoint(&self, values: &mut Vec<(Key, String)>) -> Result<bool> {
        let given = self.either(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"], "s3.endpoint_url");
        let Some(given) = given.or_else(|| self.profile.get("endpoint_url")) else { return Ok(false) };
        let is_plain = |url: &Url| !url.authority().contains('@') && url.query().is_none() && url.fragment().is_none();
        let url = Url::parse(given).ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url));
        let url = url.ok_or_else(|| wrong("The AWS endpoint must be of the form https://host[:port], or http://."))?;
        values.insert(0, (Key::Client(ClientConfigKey::AllowHttp), (url.scheme() == "http").to_string()));
        values.push((Key::S3Endpoint, url.as_str().trim_end_matches('/').to_owned()));
        Ok(true)
    }
}

/// Nothing here connects: a wrong answer in a test of the command could reach a real service.
#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "[default]\nregion = eu-west-1\n\n[profile lab]\n# region = no\nRegion=lab-1\nservices = own\n\
        endpoint_url = https://all.example\n[profile sso]\nsso_session = work\n[profile plain]\n\
        endpoint_url = http://all.example:9000/\n[services own]\nsts =\n  endpoint_url = https://sts.example\n\
        s3 =\n  endpoint_url = https://s3.example\n";
    const KEYS: &str = "[default]\r\naws_access_key_id = A\r\naws_secret_access_key = a\r\n[lab]\n  \
        aws_access_key_id = B\n  aws_secret_access_key = b=\n  aws_session_token = t\n";

    fn resolve(variables: &str) -> Result<Settings> {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Settings::resolve(pairs.map(|(name, value)| (format!("AWS_{name}"), value.to_owned())), CONFIG, KEYS)
    }

    fn summary(variables: &str) -> String {
        let values = resolve(variables).unwrap().values;
        let last = |key| values.iter().rfind(|(known, _)| *known == key).map_or("-", |(_, value)| value);
        [Key::AccessKeyId, Key::SecretAccessKey, Key::Token, Key::Region, Key::S3Endpoint].map(last).join(" ")
    }

    #[test]
    fn the_environment_comes_before_the_profile_and_keys_are_never_mixed() {
        assert_eq!(summary("SESSION_TOKEN=stale PROFILE="), "A a - eu-west-1 -");
        assert_eq!(summary("PROFILE=lab"), "B b= t lab-1 https://s3.example");
        assert_eq!(summary("PROFILE=plain"), "- - - - http://all.example:9000");
        let all = "PROFILE=lab ACCESS_KEY_ID=C SECRET_ACCESS_KEY=c DEFAULT_REGION=r ENDPOINT_URL=http://h";
        assert_eq!(summary(all), "C c - r http://h");
    }

    #[test]
    fn the_machine_is_asked_for_a_role_last_and_only_if_allowed() {
        let credentials = |variables| resolve(variables).map(|it| it.credentials).map_err(|fault| fault.code.as_str());
        assert_eq!(credentials(""), Ok(Credentials::Keys));
        assert_eq!(credentials("PROFILE=plain"), Ok(Credentials::Role));
        assert_eq!(credentials("PROFILE=plain NO_SIGN_REQUEST=YES"), Ok(Credentials::Anonymous));
        assert_eq!(credentials("PROFILE=plain EC2_METADATA_DISABLED=True"), Err("no-credentials"));
        assert_eq!(credentials("PROFILE=sso"), Err("no-credentials"));
        for wrong in ["PROFILE=other", "ENDPOINT_URL=host:9000", "ENDPOINT_URL=http://a:b@h", "REGION=a/b"] {
            assert_eq!(credentials(wrong), Err("usage"));
        }
    }
}
