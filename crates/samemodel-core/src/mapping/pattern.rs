//! Matches name patterns: `{n}` stands for text within one segment, and `*` for any text.

use std::fmt;

use smallvec::SmallVec;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Hole {
    Named(String),
    /// Stars carry over in order.
    Star(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Part {
    Literal(String),
    Hole(Hole),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern(Vec<Part>);

/// The text that each placeholder matched.
pub struct Bindings<'p, 'n>(SmallVec<[(&'p Hole, &'n str); 4]>);

/// Matching backtracks, so its cost grows with the number of placeholders.
const MOST_HOLES: usize = 8;

impl Pattern {
    pub fn literal(name: &str) -> Self {
        Self(vec![Part::Literal(name.to_owned())])
    }

    /// A backslash escapes the next character.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut parts, mut stars, mut characters) = (Vec::new(), 0.., text.chars());
        while let Some(character) = characters.next() {
            let plain = match character {
                '*' => {
                    parts.extend(stars.next().map(|number| Part::Hole(Hole::Star(number))));
                    continue;
                }
                '{' => {
                    let (name, rest) = characters
                        .as_str()
                        .split_once('}')
                        .ok_or_else(|| format!("`{text}` has a `{{` without a `}}`"))?;
                    parts.push(Part::Hole(Hole::Named(name.to_owned())));
                    characters = rest.chars();
                    continue;
                }
                '\\' => characters.next().unwrap_or('\\'),
                other => other,
            };
            match parts.last_mut() {
                Some(Part::Literal(literal)) => literal.push(plain),
                _ => parts.push(Part::Literal(plain.into())),
            }
        }
        let pattern = Self(parts);
        match pattern.holes().count() {
            _ if text.is_empty() => Err("a name is empty".to_owned()),
            ..=MOST_HOLES => Ok(pattern),
            _ => Err(format!("`{text}` has more than {MOST_HOLES} placeholders")),
        }
    }

    /// Appends `text` to a pattern's source, as plain text.
    pub fn escape_into(source: &mut String, text: &str) {
        for character in text.chars() {
            source.extend(matches!(character, '*' | '{' | '\\').then_some('\\').into_iter().chain([character]));
        }
    }

    fn holes(&self) -> impl Iterator<Item = &Hole> {
        self.0.iter().filter_map(|part| if let Part::Hole(hole) = part { Some(hole) } else { None })
    }

    pub fn as_literal(&self) -> Option<&str> {
        if let [Part::Literal(name)] = &self.0[..] { Some(name) } else { None }
    }

    pub fn can_be_filled_from(&self, other: &Self) -> bool {
        self.holes().all(|hole| other.holes().any(|theirs| theirs == hole))
    }

    pub fn bind<'p, 'n>(&'p self, name: &'n str) -> Option<Bindings<'p, 'n>> {
        let mut bindings = Bindings(SmallVec::new());
        bindings.extend_over(&self.0, name).then_some(bindings)
    }

    pub fn fill(&self, bindings: &Bindings) -> String {
        self.0
            .iter()
            .map(|part| match part {
                Part::Literal(literal) => literal.as_str(),
                Part::Hole(hole) => bindings.get(hole).unwrap_or_default(),
            })
            .collect()
    }
}

impl<'p, 'n> Bindings<'p, 'n> {
    /// The text that `{name}` matched.
    pub fn named(&self, name: &str) -> Option<&'n str> {
        self.0.iter().find(|(hole, _)| matches!(hole, Hole::Named(own) if own == name)).map(|(_, text)| *text)
    }

    fn get(&self, hole: &Hole) -> Option<&'n str> {
        self.0.iter().find(|(bound, _)| *bound == hole).map(|(_, text)| *text)
    }

    fn extend_over(&mut self, parts: &'p [Part], name: &'n str) -> bool {
        let (hole, rest) = match parts {
            [] => return name.is_empty(),
            [Part::Literal(literal), rest @ ..] => {
                return name.strip_prefix(literal).is_some_and(|name| self.extend_over(rest, name));
            }
            [Part::Hole(hole), rest @ ..] => (hole, rest),
        };
        if let Some(text) = self.get(hole) {
            return name.strip_prefix(text).is_some_and(|name| self.extend_over(rest, name));
        }
        let lengths = match hole {
            Hole::Named(_) => 1..=name.find('.').unwrap_or(name.len()),
            Hole::Star(_) => 0..=name.len(),
        };
        lengths.filter_map(|length| name.split_at_checked(length)).any(|(text, name)| {
            self.0.push((hole, text));
            self.extend_over(rest, name) || self.0.pop().is_none()
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut source = String::new();
        for part in &self.0 {
            match part {
                Part::Literal(literal) => Self::escape_into(&mut source, literal),
                Part::Hole(Hole::Named(name)) => source.extend(["{", name, "}"]),
                Part::Hole(Hole::Star(_)) => source.push('*'),
            }
        }
        formatter.write_str(&source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_carry_over_by_name_and_stars_in_order() {
        let [from, to] = ["h.{n}.*.e{m}.*", r"b.{m}.{n}.*\*.*"].map(|text| Pattern::parse(text).unwrap());
        assert_eq!(to.fill(&from.bind("h.10.a.b.e3.weight").unwrap()), "b.3.10.a.b*.weight");
        assert!(from.bind("h..a.e3.weight").is_none());
        assert_eq!(to.to_string(), r"b.{m}.{n}.*\*.*");
    }
}
