//! The pieces of a SentencePiece model. The field numbers are those of sentencepiece_model.proto.

use std::collections::BTreeMap;

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;

use super::onnx::wire::Payload::{Delimited, Fixed32, Varint};
use super::onnx::wire::Wire;

pub struct Piece {
    pub text: String,
    pub score: f32,
    /// 1 is normal; 2 to 6 are unknown, control, user-defined, unused and byte.
    pub kind: u64,
}

#[derive(Default)]
pub struct SentencePiece {
    /// In the order of their ids.
    pub pieces: Vec<Piece>,
    pub charsmap: Vec<u8>,
    /// The fields that bear on encoding and decoding, by message and number. The others record the training.
    pub options: BTreeMap<(u64, u64), Vec<u8>>,
}

/// Of the trainer's spec: the model's type, whitespace as a suffix, byte fallback, and the special pieces.
const TRAINER_OPTIONS: [u64; 12] = [3, 24, 35, 40, 41, 42, 43, 44, 45, 46, 47, 48];
/// Of a normaliser's spec: the character map, and the three flags on whitespace.
const NORMALIZER_OPTIONS: [u64; 4] = [2, 3, 4, 5];

pub fn read(file: &Bytes) -> Result<Vec<Piece>> {
    read_whole(file).map(|model| model.pieces)
}

pub fn read_whole(file: &Bytes) -> Result<SentencePiece> {
    let mut model = SentencePiece::default();
    Wire::new(file).message(file.len(), |wire, message, payload| match (message, payload) {
        (1, Delimited(length)) => wire.push(&mut model.pieces, |wire| piece(wire, length)),
        (2 | 3 | 5, Delimited(length)) => wire.message(length, |wire, number, payload| {
            let counts = if message == 2 { &TRAINER_OPTIONS[..] } else { &NORMALIZER_OPTIONS }.contains(&number);
            let value = match payload {
                Varint(value) if counts => value.to_le_bytes().to_vec(),
                Delimited(length) if counts => wire.bytes(length)?,
                _ => return Ok(()),
            };
            model.options.insert((message, number), value);
            Ok(())
        }),
        _ => Ok(()),
    })?;
    model.charsmap = model.options.get(&(3, 2)).cloned().unwrap_or_default();
    Ok(model)
}

fn piece(wire: &mut Wire, length: u64) -> Result<Piece> {
    let mut piece = Piece { text: String::new(), score: 0.0, kind: 1 };
    wire.message(length, |wire, number, payload| {
        match (number, payload) {
            (1, Delimited(length)) => piece.text = wire.text(length)?,
            (2, Fixed32(bits)) => piece.score = f32::from_bits(bits),
            (3, Varint(kind)) => piece.kind = kind,
            _ => {}
        }
        Ok(())
    })?;
    Ok(piece)
}
