//! Bucket addresses, which reports show even in a build without object stores.

/// The address as a report may show it. Some tools take a key and its secret before the bucket.
pub fn s3_name(address: &str) -> String {
    let (name, _) = address.split_once('/').unwrap_or((address, ""));
    format!("s3://{}", if is_bucket(name) { address } else { address.rsplit_once('@').map_or(address, |it| it.1) })
}

pub fn is_bucket(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}
