//! Encodes numbers, strings and lists for hashing, such that no two inputs give the same bytes.

use blake3::{Hash, Hasher};
use samemodel_tensor::model::{Number, Plain, Tensor};

#[derive(Default)]
pub struct Transcript(Hasher);

impl Transcript {
    pub fn titled(title: &str) -> Self {
        let mut transcript = Self::default();
        transcript.text(title);
        transcript
    }

    pub fn number(&mut self, number: u64) -> &mut Self {
        self.0.update(&number.to_le_bytes());
        self
    }

    pub fn text(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.number(text.as_ref().len() as u64).0.update(text.as_ref());
        self
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let items = items.into_iter();
        let out = self.number(items.len() as u64);
        items.fold(out, |out, item| write(out, item))
    }

    /// `values` is the hash of its row-major bytes.
    pub fn tensor(&mut self, tensor: &Tensor, values: &Hash) -> &mut Self {
        self.text(tensor.dtype.name()).list(tensor.shape(), |out, &size| out.number(size)).0.update(values.as_bytes());
        self
    }

    pub fn plain(&mut self, plain: &Plain) -> &mut Self {
        match plain {
            Plain::None => self.text("none"),
            Plain::Bool(flag) => self.text("bool").number((*flag).into()),
            Plain::Number(Number::Integer(value)) => self.text("int").text(value.to_string()),
            Plain::Number(Number::Real(value)) => self.text("float").number(value.to_bits()),
            Plain::Number(Number::Complex(re, im)) => self.text("complex").number(re.to_bits()).number(im.to_bits()),
            Plain::Text(text) => self.text("str").text(&**text),
            Plain::Bytes(bytes) => self.text("bytes").text(bytes),
            Plain::Symbol(description) => self.text("symbol").text(&**description),
        }
    }

    pub fn finish(&self) -> String {
        self.0.finalize().to_string()
    }
}
