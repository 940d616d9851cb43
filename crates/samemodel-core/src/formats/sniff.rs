//! Telling formats by content, and naming what a failed download leaves behind.

use crate::bytes::Bytes;
use crate::fault::{Fault, Result};
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    Safetensors,
    Zip,
    Pickle,
    Npy,
    Onnx,
    Gguf,
    Json,
    Empty,
    LfsPointer,
    Html,
    /// A known format that is not read, with advice.
    Foreign(&'static str),
    Unknown,
}

/// The first pickle of a legacy checkpoint at protocols 0 and 1.
const TEXT_MAGIC_NUMBER: &[u8] = b"L119547037146038801333356";

pub fn sniff(file: &Bytes) -> Result<Signature> {
    let head = file.read_vec(0, file.len().min(512), limits::HEADER_BYTES)?;
    let text = encoding_rs::UTF_8.decode(&head).0.trim_start().to_ascii_lowercase();
    let (length, header) = head.split_at(head.len().min(8));
    let is_json_header = header.trim_ascii_start().starts_with(b"{");
    Ok(match &head[..] {
        [] => Signature::Empty,
        // First, because a header length can begin with the bytes of any other signature.
        _ if is_json_header && length.ends_with(&[0; 4]) => Signature::Safetensors,
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Signature::Zip,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Signature::Npy,
        [0x80, 2..=5, ..] | [b'}' | b']', b'q', ..] | [b'(', b'd' | b'l', b'p', ..] => Signature::Pickle,
        _ if [TEXT_MAGIC_NUMBER, b"ccollections\n", b"ccopy_reg\n", b"ctorch"]
            .iter()
            .any(|it| head.starts_with(it)) =>
        {
            Signature::Pickle
        }
        [b'G', b'G', b'U', b'F', ..] => Signature::Gguf,
        [0x89, b'H', b'D', b'F', ..] => Signature::Foreign("an HDF5 file. Save the weights as safetensors or .npz"),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => Signature::Foreign("a compressed file. Unpack it first"),
        _ if head.get(257..262) == Some(b"ustar") => Signature::Foreign(
            "a tar archive. Unpack it or, if it is a very old PyTorch checkpoint, load and save it again",
        ),
        _ if super::onnx::recognises(&head) => Signature::Onnx,
        _ if text.starts_with("version https://git-lfs") => Signature::LfsPointer,
        _ if text.starts_with('<')
            && ["<!doctype", "<html", "<head", "<body", "<?xml"].iter().any(|tag| text.contains(tag)) =>
        {
            Signature::Html
        }
        _ if text.starts_with('{') => Signature::Json,
        _ if header.starts_with(b"{\"") => Signature::Safetensors,
        _ => Signature::Unknown,
    })
}

impl Signature {
    pub fn is_model(self) -> bool {
        matches!(self, Self::Safetensors | Self::Zip | Self::Pickle | Self::Npy | Self::Onnx | Self::Gguf)
    }

    /// Why a file with this signature was not read as a model.
    pub fn refusal(self, file: &str) -> Fault {
        let broken = |what: &str| Fault::broken("not-a-model", format!("{file} {what}."));
        match self {
            Self::Empty => broken("is empty. Download, copy or save it again"),
            Self::LfsPointer => broken("is a Git LFS pointer, not the file itself. Run `git lfs pull`"),
            Self::Html => {
                broken("is an HTML or XML page, such as a sign-in or error page. Download the raw file again")
            }
            Self::Foreign(advice) => Fault::unsupported(file, format_args!("this is {advice}.")),
            Self::Json => Fault::unsupported(
                file,
                "this JSON file is neither a model nor a shard index with a weight_map. Give the weights or their \
                 folder.",
            ),
            Self::Zip => Fault::unsupported(file, "this zip archive is not a PyTorch or NumPy file. Unpack it first."),
            _ => Fault::unsupported(
                file,
                "not a known model format. Give a safetensors, PyTorch, ONNX, GGUF or NumPy file, or a folder of them.",
            ),
        }
    }
}
