//! Telling a receipt, which is an in-toto Statement v1, from other JSON.

use samemodel_base::bytes::Blob;
use serde_json::Value;

use super::json;

pub const STATEMENT: &str = "https://in-toto.io/Statement/v1";
const ANY_VERSION: &str = "urn:samemodel:receipt:";

/// Whether `file` is a receipt of any version.
pub fn is_receipt(file: &dyn Blob) -> bool {
    // A file that may be large is read only if it starts as JSON does, in any encoding.
    file.read_array(0).is_ok_and(|start: [u8; 8]| start.contains(&b'{'))
        && json::read(file).is_ok_and(|statement| version_of(&statement).is_some())
}

pub fn version_of(statement: &Value) -> Option<&str> {
    statement["predicateType"].as_str().filter(|name| statement["_type"] == STATEMENT && name.starts_with(ANY_VERSION))
}
