//! Packs a long list of short texts, such as a vocabulary, into one allocation.

use std::borrow::Cow;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Texts {
    bytes: Vec<u8>,
    /// Every reader's limit on bytes is far below the largest of these.
    ends: Vec<u32>,
}

impl Texts {
    pub fn with_capacity(count: usize) -> Self {
        Self { bytes: Vec::new(), ends: Vec::with_capacity(count) }
    }

    /// Lengthens the text that `end` will complete.
    pub fn write(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn end(&mut self) {
        self.ends.push(self.bytes.len().try_into().unwrap_or(u32::MAX));
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn bytes(&self, at: usize) -> Option<&[u8]> {
        let end = *self.ends.get(at)? as usize;
        Some(&self.bytes[at.checked_sub(1).map_or(0, |previous| self.ends[previous] as usize)..end])
    }

    /// Some vocabularies hold tokens that are parts of a character. Those are escaped.
    pub fn get(&self, at: usize) -> Option<Cow<'_, str>> {
        let bytes = self.bytes(at)?;
        Some(str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string().into(), Cow::from))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Cow<'_, str>> {
        (0..self.len()).map(|at| self.get(at).unwrap_or_default())
    }
}

impl<T: AsRef<str>> FromIterator<T> for Texts {
    fn from_iter<I: IntoIterator<Item = T>>(texts: I) -> Self {
        let mut packed = Self::default();
        for text in texts {
            packed.write(text.as_ref().as_bytes());
            packed.end();
        }
        packed
    }
}
