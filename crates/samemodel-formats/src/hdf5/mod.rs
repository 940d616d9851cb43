//! HDF5 as Keras writes it: groups of contiguous datasets, and attributes that hold text.
//!
//! It is read here because the libraries for it give values, and not the offsets that a lazy tensor needs.

mod header;

use std::collections::BTreeMap;

use header::{ATTRIBUTE, DATASPACE, DATATYPE, EXTERNAL_FILES, File, LAYOUT, Message, UNDEFINED, text};
use samemodel_base::bytes::{Bytes, Memory, Slice};
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dims, Model, Tensor, Value};

use crate::fields::Fields;
use crate::npy::ElementType;
use crate::tree::Tree;

/// The attributes that hold strings, by the dotted path of their group and their own name.
pub type Attributes = BTreeMap<(String, String), Vec<String>>;

pub fn read(bytes: &Bytes) -> Result<(Model, Attributes)> {
    let mut walker = Walker { file: File::open(bytes)?, tree: Tree::new(bytes.name()), attributes: BTreeMap::new() };
    walker.visit(walker.file.root, String::new(), 0)?;
    Ok((walker.tree.into_model(), walker.attributes))
}

struct Walker<'a> {
    file: File<'a>,
    tree: Tree<'a>,
    attributes: Attributes,
}

impl Walker<'_> {
    fn visit(&mut self, address: u64, path: String, depth: u64) -> Result<()> {
        if address == UNDEFINED {
            return self.tree.add(path, Value::Tensor(Tensor::unread("it is a link to another place")));
        }
        let messages = self.file.messages(address)?;
        let mut attributes = BTreeMap::new();
        for message in messages.iter().filter(|message| message.kind == ATTRIBUTE && !message.is_shared) {
            attributes.extend(self.attribute(&message.body)?);
        }
        if messages.iter().any(|message| message.kind == LAYOUT) {
            // HDF5 has no bfloat16, so Keras stores opaque bytes and names their type.
            let is_bf16 = attributes.get("dtype").is_some_and(|dtype| dtype == &["bfloat16"]);
            let tensor = self.dataset(&path, &messages, is_bf16)?;
            return self.tree.add(path, Value::Tensor(tensor));
        }
        for (name, strings) in attributes {
            self.attributes.insert((self.tree.path("", &path, depth)?, name), strings);
        }
        for (name, child) in self.file.links(&messages)? {
            let path = self.tree.path(&path, &name, depth)?;
            self.visit(child, path, depth + 1)?;
        }
        Ok(())
    }

    /// `None` unless it holds strings.
    fn attribute(&mut self, body: &[u8]) -> Result<Option<(String, Vec<String>)>> {
        const STRING: u64 = 3;
        const VARIABLE_LENGTH: u64 = 9;
        let mut fields = self.file.fields(body);
        let (version, flags) = (fields.integer(1)?, fields.integer(1)?);
        let lengths = [fields.integer(2)?, fields.integer(2)?, fields.integer(2)?];
        fields.take((version == 3).into())?;
        let mut part = |length: u64| fields.part(if version == 1 { length.next_multiple_of(8) } else { length });
        let (name, mut datatype, dataspace) = (part(lengths[0])?, part(lengths[1])?, part(lengths[2])?);
        let (class, bits, width) = (datatype.integer(1)? & 0xf, datatype.integer(3)?, datatype.integer(4)?);
        let is_text = class == STRING || class == VARIABLE_LENGTH && bits & 0xf == 1;
        if !is_text || flags != 0 || width == 0 {
            return Ok(None);
        }
        let count = shape(dataspace)?.map_or(0, |shape| shape.into_iter().fold(1, u64::saturating_mul));
        let string = |_| {
            let element = fields.part(width)?;
            if class == STRING { Ok(text(element.rest)) } else { self.file.string(element) }
        };
        Ok(Some((text(name.rest), (0..count).map(string).collect::<Result<_>>()?)))
    }

    fn dataset(&self, name: &str, messages: &[Message], is_bf16: bool) -> Result<Tensor> {
        let body = |kind| {
            let message = messages.iter().find(|message| message.kind == kind && !message.is_shared);
            message.map(|message| self.file.fields(&message.body))
        };
        let element = body(DATATYPE).map(|datatype| element_type(datatype, is_bf16)).transpose()?.flatten();
        let shape = body(DATASPACE).map(shape).transpose()?.flatten();
        let (Some(element), Some(shape), Some(mut layout)) = (element, shape, body(LAYOUT)) else {
            return Ok(Tensor::unread("its HDF5 type is not supported"));
        };
        let stored = match (layout.integer(1)?, layout.integer(1)?) {
            _ if shape.contains(&0) => Memory::blob(self.file.bytes.name(), Vec::new()),
            (3..=5, 0) => {
                let length = layout.integer(2)?;
                Memory::blob(self.file.bytes.name(), layout.take(length)?.to_vec())
            }
            (3..=5, 1) if body(EXTERNAL_FILES).is_none() => match layout.integer(8)? {
                UNDEFINED => return Ok(Tensor::unread("its values were never written")),
                address => Slice::of(self.file.bytes, address, layout.integer(8)?)?,
            },
            _ => return Ok(Tensor::unread("it is stored in chunks, compressed, or in another file")),
        };
        element.array(name, shape, false, stored, 0)
    }
}

/// `None` for the null dataspace.
fn shape(mut dataspace: Fields) -> Result<Option<Dims>> {
    let (version, rank, kind) = (dataspace.integer(1)?, dataspace.integer(1)?, dataspace.take(2)?[1]);
    dataspace.take(if version == 1 { 4 } else { 0 })?;
    (version == 1 || kind != 2).then(|| (0..rank).map(|_| dataspace.integer(8)).collect()).transpose()
}

fn element_type(mut datatype: Fields, is_bf16: bool) -> Result<Option<ElementType>> {
    const OPAQUE: u64 = 5;
    const ENUMERATION: u64 = 8;
    let (class, bits, width) = (datatype.integer(1)? & 0xf, datatype.integer(3)?, datatype.integer(4)?);
    let order = if bits & 1 == 0 { '<' } else { '>' };
    let kind = match class {
        OPAQUE if is_bf16 && width == 2 => return Ok(ElementType::named("bfloat16")),
        // h5py writes NumPy's bool in this way.
        ENUMERATION if bits == 2 && width == 1 && datatype.rest.windows(6).any(|it| it == b"FALSE\0") => 'b',
        // Each element must fill its bytes.
        0 | 1 if (datatype.integer(2)?, datatype.integer(2)?) != (0, 8 * width) => return Ok(None),
        0 if bits & 8 == 0 => 'u',
        0 => 'i',
        // IEEE's place and width of the exponent, and of the mantissa.
        1 if matches!(datatype.take(4)?, [10, 5, 0, 10] | [23, 8, 0, 23] | [52, 11, 0, 52]) => 'f',
        _ => return Ok(None),
    };
    Ok(ElementType::parse(&format!("{order}{kind}{width}")))
}
