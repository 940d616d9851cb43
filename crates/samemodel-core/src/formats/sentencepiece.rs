//! The pieces of a SentencePiece model. The field numbers are those of sentencepiece_model.proto.

use super::onnx::wire::Payload::{Delimited, Fixed32, Varint};
use super::onnx::wire::Wire;
use crate::bytes::Bytes;
use crate::fault::Result;

pub struct Piece {
    pub text: String,
    pub score: f32,
    /// 1 is normal; 2 to 6 are unknown, control, user-defined, unused and byte.
    pub kind: u64,
}

/// In the order of their ids.
pub fn read(file: &Bytes) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    Wire::new(file).message(file.len(), |wire, number, payload| match (number, payload) {
        (1, Delimited(length)) => wire.push(&mut pieces, |wire| piece(wire, length)),
        _ => Ok(()),
    })?;
    Ok(pieces)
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
