//! Name patterns in which `*` stands for any text, dots included.
//!
//! Tensor names may hold brackets, braces and backslashes, so no other character is special.

/// What each `*` of `pattern` stands for in `name`, each as short as it can be.
pub fn captures<'a>(pattern: &str, name: &'a str) -> Option<Vec<&'a str>> {
    let Some((head, tail)) = pattern.split_once('*') else {
        return (pattern == name).then(Vec::new);
    };
    let (middle, last) = tail.rsplit_once('*').map_or((None, tail), |(middle, last)| (Some(middle), last));
    let mut rest = name.strip_prefix(head)?.strip_suffix(last)?;
    let mut found = Vec::new();
    for literal in middle.into_iter().flat_map(|middle| middle.split('*')) {
        let (before, after) = rest.split_once(literal)?;
        found.push(before);
        rest = after;
    }
    found.push(rest);
    Some(found)
}

pub fn matches(pattern: &str, name: &str) -> bool {
    captures(pattern, name).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_span_dots_and_nothing_else_is_special() {
        assert_eq!(captures("h.*.attn.*", "h.1.x.attn.c.bias"), Some(vec!["1.x", "c.bias"]));
        assert!(matches("w[0]", "w[0]"));
        assert!(!matches("w[0]", "w0"));
        assert!(!matches("h.*.attn.bias", "h.0.attn.c_attn.bias"));
        assert!(!matches("ab*ba", "aba"));
    }
}
