//! Turns what a visitor typed into a name on the Hub, or refuses it.
//!
//! The library also reads local paths and any address, so it never gets a visitor's text: only what is rebuilt here
//! from checked parts.

use super::refusal::Refusal;

const HUB_PAGES: [&str; 4] = ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/"];

/// The `hf://` location for `owner/name[@revision][/path]`, with or without `hf://`, or for the address of its page.
pub fn model(text: &str) -> Result<String, Refusal> {
    let text = text.trim();
    let name = match page_path(text) {
        Some(path) => match path.splitn(4, '/').collect::<Vec<_>>()[..] {
            [owner, name] => Some(format!("{owner}/{name}")),
            [owner, name, "tree" | "blob" | "resolve", rest] => Some(format!("{owner}/{name}@{rest}")),
            _ => None,
        },
        None => Some(text.strip_prefix("hf://").unwrap_or(text).trim_end_matches('/').to_owned()),
    };
    name.filter(|name| is_model(name)).map(|name| format!("hf://{name}")).ok_or_else(|| not_on_hub(text))
}

/// The repository for `owner/name` or the address of its page, with the number if that is a pull request's page.
pub fn pull_request(text: &str) -> Result<(String, Option<u64>), Refusal> {
    let text = text.trim();
    let path = page_path(text).or(text.strip_prefix("hf://")).unwrap_or(text).trim_end_matches('/');
    let (owner, name, number) = match path.split('/').collect::<Vec<_>>()[..] {
        [owner, name] => (owner, name, None),
        [owner, name, "discussions", number] | [owner, name, "discussions", number, "files"] => {
            (owner, name, Some(number.parse().map_err(|_| not_on_hub(text))?))
        }
        _ => return Err(not_on_hub(text)),
    };
    if is_id(owner) && is_id(name) { Ok((format!("{owner}/{name}"), number)) } else { Err(not_on_hub(text)) }
}

fn page_path(text: &str) -> Option<&str> {
    let mirror = std::env::var("HF_ENDPOINT").map(|endpoint| format!("{}/", endpoint.trim_end_matches('/')));
    let mut sites = HUB_PAGES.into_iter().chain(mirror.as_deref().ok().filter(|site| site.contains("://")));
    let path = sites.find_map(|site| text.strip_prefix(site))?;
    path.split(['?', '#']).next().map(|path| path.trim_end_matches('/'))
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
