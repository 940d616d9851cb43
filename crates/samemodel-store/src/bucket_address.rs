//! The addresses of object stores, which reports show even in a build without them.

use percent_encoding::percent_decode_str;
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Amazon,
    Google,
    Azure,
}

#[derive(Debug, PartialEq, Eq)]
pub struct BucketAddress {
    pub provider: Provider,
    pub bucket: String,
    pub path: String,
}

impl Provider {
    pub fn of_scheme(scheme: &str) -> Option<Self> {
        [Self::Amazon, Self::Google, Self::Azure].into_iter().find(|it| it.scheme() == scheme)
    }

    pub fn scheme(self) -> &'static str {
        match self {
            Self::Amazon => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }

    /// The address as a report may show it. Some tools take a key and its secret before the bucket.
    pub fn name_of(self, address: &str) -> String {
        let shown = match BucketAddress::parse(self, address) {
            Some(_) => address,
            None => address.rsplit_once('@').map_or(address, |(_, rest)| rest),
        };
        format!("{}://{shown}", self.scheme())
    }
}

impl BucketAddress {
    /// Reads what follows the scheme.
    pub fn parse(provider: Provider, address: &str) -> Option<Self> {
        let (bucket, path) = address.split_once('/').unwrap_or((address, ""));
        let is_bucket = bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
            && bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        is_bucket.then(|| Self { provider, bucket: bucket.to_owned(), path: path.to_owned() })
    }

    /// Reads an object's address as Amazon's console shows it. One with a query is signed already, and needs no keys.
    pub fn of_url(url: &Url) -> Option<Self> {
        let host = url.host_str()?.strip_suffix(".amazonaws.com").filter(|_| url.query().is_none())?;
        let labels: Vec<_> = host.split('.').collect();
        let service = labels.iter().rposition(|label| *label == "s3" || label.starts_with("s3-"))?;
        let is_of_buckets = !["accesspoint", "website", "object-lambda"].iter().any(|it| labels[service].contains(it));
        let address = format!("{}{}", labels[..service].join("."), percent_decode_str(url.path()).decode_utf8().ok()?);
        Self::parse(Provider::Amazon, address.trim_start_matches('/')).filter(|_| is_of_buckets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazons_web_addresses_name_a_bucket_and_a_key() {
        let read =
            |url| BucketAddress::of_url(&Url::parse(url).unwrap()).map(|it| format!("{} {}", it.bucket, it.path));
        for url in [
            "https://my.runs.s3.eu-west-1.amazonaws.com/a%20b/c",
            "https://my.runs.s3-eu-west-1.amazonaws.com/a%20b/c",
            "https://my.runs.s3.amazonaws.com/a%20b/c",
            "https://s3.eu-west-1.amazonaws.com/my.runs/a%20b/c",
        ] {
            assert_eq!(read(url).as_deref(), Some("my.runs a b/c"), "{url}");
        }
        for url in [
            "https://runs.s3.amazonaws.com/a?X-Amz-Signature=1",
            "https://runs.s3-website-us-east-1.amazonaws.com/a",
            "https://runs.s3.amazonaws.com.example/a",
        ] {
            assert_eq!(read(url), None, "{url}");
        }
    }
}
