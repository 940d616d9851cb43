//! Model formats that are named, and not read.

use samemodel_base::glob;

const TENSORFLOW: &str = "a TensorFlow checkpoint or SavedModel, which is not read. Load it, and save it with Keras";
const TFLITE: &str = "a TFLite model, which is not read. Use `reload` to compare its predictions";
const OPENVINO: &str = "an OpenVINO model, which is not read. Use `reload` to compare its predictions";
const CORE_ML: &str = "a Core ML model, which is not read. Use `reload` to compare its predictions";
const EXECUTORCH: &str = "an ExecuTorch program, which is not read. Use `reload` to compare its predictions";

/// Most of these have no signature, and some would pass for damaged ONNX.
const NAMES: [(&str, &str); 5] = [
    ("saved_model.pb *.data-*-of-* *ckpt*.index variables.index", TENSORFLOW),
    ("*.tflite", TFLITE),
    ("openvino_*.bin openvino_*.xml", OPENVINO),
    ("*.mlmodel coremldata.bin", CORE_ML),
    ("*.pte", EXECUTORCH),
];

/// What the file at `path` is, with advice.
pub fn by_name(path: &str) -> Option<&'static str> {
    let name = path.rsplit(['/', '\\']).next()?;
    NAMES.iter().find(|(patterns, _)| patterns.split(' ').any(|it| glob::matches(it, name))).map(|(_, what)| *what)
}

/// `text` is `head` in lower case.
pub(crate) fn by_content(path: &str, head: &[u8], text: &str) -> Option<&'static str> {
    match head.get(4..8)? {
        b"TFL3" => Some(TFLITE),
        [b'E', b'T', b'0'..=b'9', b'0'..=b'9'] => Some(EXECUTORCH),
        _ if text.starts_with('<') && text.contains("<net ") => Some(OPENVINO),
        // An index begins with an empty key, and has its magic number at its end.
        _ if path.ends_with(".index") && head.starts_with(&[0, 0]) => Some(TENSORFLOW),
        _ => None,
    }
}
