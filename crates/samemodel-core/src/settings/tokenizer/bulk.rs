//! Takes the merges out of tokenizer.json as it is read. As a tree of values they would fill hundreds of megabytes.

use jiter::{Jiter, Peek};
use samemodel_tensor::model::Texts;

/// Each merge as its two parts with a space between, and `text` with an empty list in their place.
/// `None` for any file that is not as tokenizers writes it.
pub fn take_from(text: &str) -> Option<(Texts, String)> {
    let mut json = Jiter::new(text.as_bytes()).with_allow_inf_nan();
    for wanted in ["model", "merges"] {
        let mut is_found = json.next_object().ok()?? == wanted;
        while !is_found {
            json.next_skip().ok()?;
            is_found = json.next_key().ok()?? == wanted;
        }
    }
    let (start, mut merges) = (json.current_index(), Texts::default());
    let mut next = json.next_array().ok()?;
    while let Some(kind) = next {
        if kind == Peek::String {
            merges.write(json.known_str().ok()?.as_bytes())
        } else {
            write_pair(&mut json, &mut merges)?
        }
        merges.end();
        next = json.array_step().ok()?;
    }
    // Line breaks stay, so that a mistake further on is reported at its own line.
    let lines = "\n".repeat(text.get(start..json.current_index())?.bytes().filter(|byte| *byte == b'\n').count());
    Some((merges, [&text[..start], "[]", &lines, &text[json.current_index()..]].concat()))
}

fn write_pair(json: &mut Jiter, merges: &mut Texts) -> Option<()> {
    json.next_array().ok()??;
    merges.write(json.next_str().ok()?.as_bytes());
    merges.write(b" ");
    json.array_step().ok()??;
    merges.write(json.next_str().ok()?.as_bytes());
    json.array_step().ok()?.is_none().then_some(())
}
