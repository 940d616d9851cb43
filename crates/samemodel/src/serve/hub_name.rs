//! Turns what a visitor typed into a name on the Hub, or refuses it.
//!
//! The library also reads local paths and any address, so it never gets a visitor's text: only what is rebuilt here
//! from checked parts.

use super::refusal::Refusal;

const HUB_HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// The `hf://` location for `owner/name[@revision][/path]`, with or without `hf://`, or for the address of its page.
pub fn model(text: &str) -> Result<String, Refusal> {
    let text = text.trim();
    name_in(text).filter(|name| is_model(name)).map(|name| format!("hf://{name}")).ok_or_else(|| not_on_hub(text))
}

/// The repository of a model that is written in any of those ways, with the number if it is a pull request's.
pub fn pull_request(text: &str) -> Result<(String, Option<u64>), Refusal> {
    let location = model(text)?.replace("%2F", "/").replace("%2f", "/");
    let name = &location["hf://".len()..];
    let (repository, revision) = name.split_once('@').unwrap_or((name, ""));
    let number = revision.strip_prefix("refs/pr/").and_then(|rest| rest.split('/').next()).map(str::parse);
    match number.transpose() {
        Ok(number) if repository.split('/').count() == 2 => Ok((repository.to_owned(), number)),
        _ => Err(not_on_hub(text)),
    }
}

fn name_in(text: &str) -> Option<String> {
    if let Some(name) = text.strip_prefix("hf://") {
        return Some(name.trim_end_matches('/').to_owned());
    }
    let page = page_path(text);
    let path = page.unwrap_or(text).trim_end_matches('/');
    match path.splitn(4, '/').collect::<Vec<_>>()[..] {
        [_, name, ..] if name.contains('@') => Some(path.to_owned()),
        [owner, name] | [owner, name, "discussions"] => Some(format!("{owner}/{name}")),
        [owner, name, "discussions", rest] => Some(format!("{owner}/{name}@refs/pr/{}", rest.split('/').next()?)),
        [owner, name, "tree" | "blob" | "resolve" | "commit", rest] => Some(format!("{owner}/{name}@{rest}")),
        _ => page.is_none().then(|| path.to_owned()),
    }
}

fn page_path(text: &str) -> Option<&str> {
    let mirror = std::env::var("HF_ENDPOINT").map(|endpoint| format!("{}/", endpoint.trim_end_matches('/')));
    let on_mirror = mirror.ok().filter(|site| site.contains("://")).and_then(|site| text.strip_prefix(&site));
    let bare = ["https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
    on_mirror.or_else(|| HUB_HOSTS.iter().find_map(|host| bare.strip_prefix(host)))?.split(['?', '#']).next()
}

fn is_model(text: &str) -> bool {
    // A revision spells its slashes so. No other escape is let through, since it could hide a dot.
    let plain = text.replace("%2F", "/").replace("%2f", "/");
    let Some((owner, rest)) = plain.split_once('/') else { return false };
    let (name, rest) = rest.split_once(['@', '/']).map_or((rest, None), |(name, rest)| (name, Some(rest)));
    text.starts_with(&format!("{owner}/{name}"))
        && is_id(owner)
        && is_id(name)
        && rest.is_none_or(|rest| rest.split(['/', '@']).all(is_path_part))
}

fn is_id(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

fn is_path_part(part: &str) -> bool {
    !matches!(part, "" | "." | "..") && !part.chars().any(|it| it.is_control() || "\\%?#:".contains(it))
}

fn not_on_hub(text: &str) -> Refusal {
    Refusal::invalid(format!(
        "{text:?} is not a repository on the Hugging Face Hub. Give owner/name, or an address on huggingface.co."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_model_becomes_a_hub_location() {
        for (typed, location) in [
            (" acme/net-1.5\n", "hf://acme/net-1.5"),
            ("hf://acme/net@refs/pr/3/unet/", "hf://acme/net@refs/pr/3/unet"),
            ("acme/net/my model.bin", "hf://acme/net/my model.bin"),
            ("https://huggingface.co/acme/net/?library=x", "hf://acme/net"),
            ("https://hf.co/acme/net/tree/refs%2Fpr%2F3", "hf://acme/net@refs%2Fpr%2F3"),
            ("www.huggingface.co/acme/net@refs/pr/3", "hf://acme/net@refs/pr/3"),
            ("http://huggingface.co/acme/net/discussions/3/files", "hf://acme/net@refs/pr/3"),
            ("acme/net/tree/v2/unet", "hf://acme/net@v2/unet"),
            ("hf://acme/net/tree/a.bin", "hf://acme/net/tree/a.bin"),
            ("huggingface.co/acme/net/blob/main/a/b.bin#top", "hf://acme/net@main/a/b.bin"),
        ] {
            assert_eq!(model(typed).unwrap(), location);
        }
    }

    #[test]
    fn a_pull_request_address_gives_its_number() {
        for (typed, number) in [
            ("acme/net", None),
            ("https://huggingface.co/acme/net/", None),
            ("https://huggingface.co/acme/net/discussions/12#65ab", Some(12)),
            ("hf.co/acme/net/discussions/12/files", Some(12)),
            ("https://www.huggingface.co/acme/net/tree/refs%2Fpr%2F12", Some(12)),
            ("acme/net@refs/pr/12", Some(12)),
            ("acme/net/tree/main", None),
        ] {
            assert_eq!(pull_request(typed).unwrap(), ("acme/net".to_owned(), number));
        }
    }

    #[test]
    fn paths_and_other_addresses_are_refused() {
        for typed in [
            "",
            "net",
            "/models/net",
            "./models/net",
            "../net",
            "~/net",
            r"C:\models/net",
            "file:///models/net",
            "s3://bucket/net",
            "https://elsewhere.example/acme/net",
            "https://huggingface.co.example/acme/net",
            "https://huggingface.co@elsewhere.example/acme/net",
            "acme/..",
            "acme%2Fnet",
            "acme/net@..",
            "acme/net/../../other",
            "acme/net@main%2F..%2F..",
            "acme/net/%2e%2e/other",
            "acme/net//models",
            "acme/net/a\r\nb",
        ] {
            assert!(model(typed).is_err() && pull_request(typed).is_err(), "{typed:?}");
        }
    }
}
