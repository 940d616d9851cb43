//! Telling formats by content, and naming what a failed download leaves behind.

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;

use crate::{Format, foreign};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    Safetensors,
    Zip,
    Pickle,
    Npy,
    Onnx,
    Gguf,
    /// A model format that no caller needs to tell from the others.
    Other(&'static str),
    Json,
    Empty,
    LfsPointer,
    Html,
    /// A known format that is not read, with advice.
    Foreign(&'static str),
    Unknown,
}

pub fn sniff(file: &Bytes) -> Result<Signature> {
    let head = file.read_vec(0, file.len().min(512), limits::HEADER_BYTES)?;
    let format = Format::possible_for(file.name()).find(|format| (format.recognises)(&head));
    // The signatures of the others are a few bytes, which bare values or another protobuf may begin with.
    let is_sure = |format: &&Format| matches!(format.signature, Signature::Safetensors | Signature::Zip);
    match (format, foreign::by_name(file.name()).filter(|_| format.filter(is_sure).is_none())) {
        (_, Some(advice)) => return Ok(Signature::Foreign(advice)),
        (Some(format), None) => return Ok(format.signature),
        (None, None) => {}
    }
    let text = encoding_rs::UTF_8.decode(&head).0.trim_start().to_ascii_lowercase();
    let header = head.get(8..).unwrap_or_default();
    Ok(match &head[..] {
        [] => Signature::Empty,
        _ if let Some(advice) = foreign::by_content(file.name(), &head, &text) => Signature::Foreign(advice),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => Signature::Foreign("a compressed file. Unpack it first"),
        _ if head.get(257..262) == Some(b"ustar") => Signature::Foreign(
            "a tar archive. Unpack it or, if it is a very old PyTorch checkpoint, load and save it again",
        ),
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
        matches!(self, Self::Other(_)) || Format::possible_for("").any(|format| format.signature == self)
    }

    /// Why a file with this signature was not read as a model.
    pub fn refusal(self, file: &str) -> Fault {
        let broken = |what: &str| Fault::broken(Code::NotAModel, format!("{file} {what}."));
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
            Self::Zip => {
                Fault::unsupported(file, "this zip archive is not a PyTorch, Keras or NumPy file. Unpack it first.")
            }
            _ => Fault::unsupported(
                file,
                "not a known model format. Give a safetensors, PyTorch, ONNX, GGUF, Keras, Flax, NeMo or NumPy file, or \
                 a folder of them.",
            ),
        }
    }
}
