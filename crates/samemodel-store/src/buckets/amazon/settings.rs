//! Credentials, region and endpoint, found as the AWS command line finds them: the environment, then a profile.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use object_store::aws::AmazonS3ConfigKey as Key;
use samemodel_base::bytes::open_local;
use samemodel_base::fault::{Code, Fault, Result};
use url::{Host, Url};

use super::issued::Issuer;
use super::profile::Profile;
use crate::buckets::client::USUAL_ATTEMPTS;
use crate::http::{in_home, path_variable};

/// These would have a program run, or a further role assumed.
const INDIRECT: [&str; 3] = ["credential_process", "login_session", "role_arn"];
const CONTAINER_AGENT: &str = "http://169.254.170.2";
/// Besides loopback, the hosts of ECS and EKS to which a container's token may go in the clear.
const CONTAINER_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"];

#[derive(Clone, PartialEq)]
pub enum Credentials {
    Anonymous,
    /// Keys or a web identity, which are among the values.
    Stated,
    Issued(Issuer),
    /// The role of an EC2 machine, if this is one.
    OfMachine,
}

/// Not `Debug`, since it holds secrets.
pub struct Settings {
    /// Of two for one key, the later counts.
    pub values: Vec<(Key, String)>,
    pub credentials: Credentials,
    pub region: String,
    endpoint: Option<Url>,
    /// Whether the bucket goes into the host's name, if that is stated.
    is_virtual: Option<bool>,
    pub attempts: usize,
    pub ca_bundle: Option<PathBuf>,
}

/// It becomes part of a host's name.
pub fn is_region(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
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
        let region = sources.either(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or("us-east-1");
        // The library takes it for granted that these fit in a request.
        let is_secret = |key: &Key| matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token);
        if !is_region(region)
            || values.iter().any(|(key, value)| is_secret(key) && !value.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(wrong("The AWS region or credentials hold a character that none has. Check for a stray one."));
        }
        let attempts = sources.either(&["AWS_MAX_ATTEMPTS"], "max_attempts").and_then(|text| text.parse().ok());
        let style = sources.either(&["AWS_S3_ADDRESSING_STYLE"], "s3.addressing_style").filter(|&it| it != "auto");
        let is_forced = sources.is_on(&["AWS_VIRTUAL_HOSTED_STYLE_REQUEST"]);
        Ok(Self {
            values,
            credentials,
            region: region.to_owned(),
            endpoint: sources.endpoint()?,
            is_virtual: if is_forced { Some(true) } else { style.map(|it| it == "virtual") },
            attempts: attempts.unwrap_or(USUAL_ATTEMPTS),
            ca_bundle: sources.either(&["AWS_CA_BUNDLE"], "ca_bundle").map(PathBuf::from),
        })
    }

    /// The endpoint, unless it is Amazon's, and whether the bucket is in its host. No certificate covers a bucket with
    /// a dot there.
    pub fn endpoint_of(&self, bucket: &str) -> (Option<String>, bool) {
        let is_a_label = bucket.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-');
        let is_virtual = self.is_virtual.unwrap_or(self.endpoint.is_none() && is_a_label);
        let in_host = |url: &Url| match url.domain() {
            Some(domain) if is_virtual && !domain.starts_with(&format!("{bucket}.")) => {
                url.as_str().replacen(domain, &format!("{bucket}.{domain}"), 1)
            }
            _ => url.to_string(),
        };
        let has_domain = self.endpoint.as_ref().is_none_or(|url| url.domain().is_some());
        (self.endpoint.as_ref().map(|url| in_host(url).trim_end_matches('/').to_owned()), is_virtual && has_domain)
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
            return Ok(Credentials::Anonymous);
        }
        if has("AWS_ACCESS_KEY_ID") || has("AWS_SECRET_ACCESS_KEY") {
            return Ok(Credentials::Stated);
        }
        let identity =
            in_profile(&[(Key::WebIdentityTokenFile, "web_identity_token_file"), (Key::RoleArn, "role_arn")]);
        let keys =
            in_profile(&[(Key::AccessKeyId, "aws_access_key_id"), (Key::SecretAccessKey, "aws_secret_access_key")]);
        let indirect = INDIRECT.iter().find(|key| self.profile.get(key).is_some());
        let (has_identity, assumes_role) =
            (has("AWS_WEB_IDENTITY_TOKEN_FILE") && has("AWS_ROLE_ARN"), self.profile.get("role_arn").is_some());
        if has_identity && !has("AWS_PROFILE") {
            Ok(Credentials::Stated)
        } else if identity.len() == 2 {
            values.extend(identity);
            Ok(Credentials::Stated)
        } else if let Some(session) = self.profile.get("sso_session").or(self.profile.get("sso_start_url"))
            && !assumes_role
        {
            self.single_sign_on(session).map(Credentials::Issued)
        } else if !keys.is_empty() && !assumes_role {
            values.retain(|(key, _)| *key != Key::Token);
            values.extend([keys, in_profile(&[(Key::Token, "aws_session_token")])].concat());
            Ok(Credentials::Stated)
        } else if let Some(key) = indirect {
            let advice = "Run `eval \"$(aws configure export-credentials --format env)\"` first";
            Err(Fault::error(
                Code::NoCredentials,
                format!("The AWS profile uses {key}, which is not followed. {advice}."),
            ))
        } else if has_identity {
            Ok(Credentials::Stated)
        } else if let Some(issuer) = self.container()? {
            Ok(Credentials::Issued(issuer))
        } else if self.is_on(&["AWS_EC2_METADATA_DISABLED"]) {
            Ok(Credentials::Anonymous)
        } else {
            let service = self.either(&["AWS_EC2_METADATA_SERVICE_ENDPOINT"], "ec2_metadata_service_endpoint");
            values.extend(service.map(|url| (Key::MetadataEndpoint, url.trim_end_matches('/').to_owned())));
            Ok(Credentials::OfMachine)
        }
    }

    fn single_sign_on(&self, session: &str) -> Result<Issuer> {
        let stated = |key| self.profile.get(key).ok_or_else(|| wrong(format!("The AWS profile lacks {key}.")));
        let region = Some(stated("sso_region")?).filter(|it| is_region(it));
        let portal = self.variable(&["AWS_ENDPOINT_URL_SSO"]).map(str::to_owned);
        let portal = portal.or(region.map(|it| format!("https://portal.sso.{it}.amazonaws.com"))).unwrap_or_default();
        let role = [("account_id", stated("sso_account_id")?), ("role_name", stated("sso_role_name")?)];
        let url = Url::parse_with_params(&format!("{}/federation/credentials", portal.trim_end_matches('/')), role);
        let url = url.map_err(|_| wrong("The region or endpoint of AWS single sign-on is malformed."))?;
        Ok(Issuer::SingleSignOn { url, session: session.to_owned() })
    }

    fn container(&self) -> Result<Option<Issuer>> {
        let relative =
            self.variable(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"]).map(|it| format!("{CONTAINER_AGENT}{it}"));
        let Some(address) = relative.as_deref().or(self.variable(&["AWS_CONTAINER_CREDENTIALS_FULL_URI"])) else {
            return Ok(None);
        };
        let is_safe = |url: &Url| match url.host() {
            _ if url.scheme() == "https" || CONTAINER_HOSTS.iter().any(|&it| url.host_str() == Some(it)) => true,
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let url = Url::parse(address).ok().filter(is_safe);
        Ok(Some(Issuer::Container {
            url: url
                .ok_or_else(|| wrong("The address of a container's AWS credentials must be HTTPS, or its agent's."))?,
            token: self.variable(&["AWS_CONTAINER_AUTHORIZATION_TOKEN"]).map(str::to_owned),
            token_file: self.variable(&["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]).map(PathBuf::from),
        }))
    }

    fn endpoint(&self) -> Result<Option<Url>> {
        let given = self.either(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"], "s3.endpoint_url");
        let Some(given) = given.or_else(|| self.profile.get("endpoint_url")) else { return Ok(None) };
        let is_plain = |url: &Url| !url.authority().contains('@') && url.query().is_none() && url.fragment().is_none();
        let url = Url::parse(given).ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url));
        url.map(Some).ok_or_else(|| wrong("The AWS endpoint must be of the form https://host[:port], or http://."))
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
        let settings = resolve(variables).unwrap();
        let last = |key| settings.values.iter().rfind(|(known, _)| *known == key).map_or("-", |(_, value)| value);
        let keys = [Key::AccessKeyId, Key::SecretAccessKey, Key::Token].map(last).join(" ");
        format!("{keys} {} {}", settings.region, settings.endpoint_of("runs").0.as_deref().unwrap_or("-"))
    }

    #[test]
    fn the_environment_comes_before_the_profile_and_keys_are_never_mixed() {
        assert_eq!(summary("SESSION_TOKEN=stale PROFILE="), "A a - eu-west-1 -");
        assert_eq!(summary("PROFILE=lab"), "B b= t lab-1 https://s3.example");
        assert_eq!(summary("PROFILE=plain"), "- - - us-east-1 http://all.example:9000");
        let all = "PROFILE=lab ACCESS_KEY_ID=C SECRET_ACCESS_KEY=c DEFAULT_REGION=r ENDPOINT_URL=http://h";
        assert_eq!(summary(all), "C c - r http://h");
    }

    #[test]
    fn a_bucket_is_in_the_host_where_a_certificate_covers_it() {
        let endpoint = |variables, bucket| resolve(variables).unwrap().endpoint_of(bucket);
        assert_eq!([endpoint("", "runs"), endpoint("", "my.runs")], [(None, true), (None, false)]);
        let hosted = endpoint("PROFILE=lab S3_ADDRESSING_STYLE=virtual", "runs");
        assert_eq!(hosted, (Some("https://runs.s3.example".to_owned()), true));
    }

    #[test]
    fn the_machine_is_asked_for_a_role_last_and_only_if_allowed() {
        let outcome = |variables| match resolve(variables).map(|it| it.credentials) {
            Ok(Credentials::Anonymous) => "anonymous",
            Ok(Credentials::Stated) => "stated",
            Ok(Credentials::Issued(_)) => "issued",
            Ok(Credentials::OfMachine) => "machine",
            Err(fault) => fault.code.as_str(),
        };
        assert_eq!(outcome(""), "stated");
        assert_eq!(outcome("PROFILE=plain"), "machine");
        assert_eq!(outcome("PROFILE=plain NO_SIGN_REQUEST=YES"), "anonymous");
        assert_eq!(outcome("PROFILE=plain EC2_METADATA_DISABLED=True"), "anonymous");
        assert_eq!(outcome("PROFILE=plain CONTAINER_CREDENTIALS_RELATIVE_URI=/v2/task"), "issued");
        for wrong in [
            "PROFILE=other",
            "PROFILE=sso",
            "ENDPOINT_URL=host:9000",
            "ENDPOINT_URL=http://a:b@h",
            "REGION=a/b",
            "PROFILE=plain CONTAINER_CREDENTIALS_FULL_URI=http://elsewhere.example",
            "PROFILE=plain CONTAINER_CREDENTIALS_RELATIVE_URI=@elsewhere.example",
        ] {
            assert_eq!(outcome(wrong), "usage", "{wrong}");
        }
    }
}
