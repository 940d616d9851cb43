//! Reads and compares SentencePiece and other binary tokenizer files.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_formats::sentencepiece::{self, Piece, SentencePiece};
use samemodel_tensor::model::Texts;
use serde_json::Value;

use super::stored::Stored;
use super::vocabulary::Changes;
use crate::report::Severity;
use crate::settings::comparison::{Comparison, SIDES};
use crate::settings::package::{Format, Package, both};

/// Merges are found by trying every cut of a piece.
const LONGEST_PIECE: usize = 256;

/// `None` for a file of another format.
fn read(package: &Package, file: &str) -> Result<Option<SentencePiece>> {
    Ok(package.blob(file)?.and_then(|blob| sentencepiece::read_whole(&blob).ok()).filter(|it| !it.pieces.is_empty()))
}

/// Compares the files that both sides have, since other programs read those.
pub fn compare_shared(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    for file in packages[0].files_of(Format::BinaryTokenizer) {
        let [source, export] = both(packages, |package| package.bytes(file))?;
        if comparison.ignores(&[file]) || source == export {
            continue;
        }
        let problem = match both(packages, |package| read(package, file))? {
            // tokenizer.json takes its place, and is compared with it.
            _ if export.is_none() && packages[1].has(super::WHOLE) => continue,
            _ if export.is_none() => "the export has lost this part of the tokenizer".to_owned(),
            [Some(source), Some(export)] => match changed_pieces([&source.pieces, &export.pieces]) {
                changes if changes.count > 0 => changes.describe("pieces"),
                _ if source.options != export.options => "the tokenizer's normaliser or options differ".to_owned(),
                _ => continue,
            },
            _ => "the export's tokenizer has other bytes than the source's".to_owned(),
        };
        comparison.report(Severity::Error, [file; 2], &[file], &problem);
    }
    Ok(())
}

fn changed_pieces([source, export]: [&[Piece]; 2]) -> Changes {
    let mut changes = Changes::default();
    for (id, pair) in source.iter().zip_longest(export).enumerate() {
        let pieces = <[_; 2]>::from(pair.left_and_right());
        let [ours, theirs] = pieces.map(|piece| piece.map(|it| serde_json::json!([it.text, it.score, it.kind])));
        if ours != theirs {
            changes.add(|| format!("piece {id}"), [ours.as_ref(), theirs.as_ref()]);
        }
    }
    changes
}

/// For a side with only a SentencePiece model, builds the vocabulary as transformers does and compares it with the
/// other side's. Returns whether both tokenizers can be run.
pub fn stand_in(comparison: &mut Comparison, packages: [&Package; 2], stored: &mut [Stored; 2]) -> Result<bool> {
    let Ok(side) = (0..2).filter(|&side| stored[side].vocabulary.0.is_empty()).exactly_one() else { return Ok(true) };
    let Some(file) = packages[side].files_of(Format::BinaryTokenizer).next() else { return Ok(true) };
    let (other_file, ids) = &stored[1 - side].vocabulary.0[0];
    let files = if side == 0 { [file, other_file] } else { [other_file, file] };
    let Some(model) = read(packages[side], file)? else {
        // If the other side has the file too, it is compared separately.
        if !packages[1 - side].has(file) {
            comparison.unproved(
                files,
                &["vocab"],
                &format!("the {}'s vocabulary is in a format that is not read", SIDES[side]),
            );
        }
        return Ok(false);
    };
    let id_of = |piece: &Piece| stored[1 - side].id_in(ids, &piece.text);
    let mut changes = Changes::default();
    for (id, piece) in model.pieces.iter().enumerate() {
        let (mut found, added) = ([Some(id.into()), id_of(piece)], &stored[1 - side]);
        // An added token may take the place of an unused piece.
        if found[0] != found[1]
            && !(found[1].is_none() && added.added.0.iter().any(|(_, all)| all.values().any(|it| it["id"] == id)))
        {
            found.rotate_left(side);
            changes.add(|| Value::from(&*piece.text).to_string(), found.each_ref().map(Option::as_ref));
        }
    }
    let shifts = model
        .pieces
        .iter()
        .zip(0..)
        .filter(|(piece, _)| piece.kind == 1)
        .map(|(it, id)| Some(id_of(it)?.as_i64()? - id));
    if shifts.clone().all_equal_value().is_ok_and(|shift| shift.is_some_and(|shift| shift != 0)) {
        comparison.unproved(
            files,
            &["vocab"],
            "the pieces agree but for an offset, which the tokenizer's class may or may not add",
        );
        return Ok(false);
    }
    let own = serde_json::to_string(&[&stored[side].config, &stored[side].special]).unwrap_or_default();
    let is_known = |token: &str| {
        stored[side].added_token(token).is_some() || own.contains(token) || token.starts_with("<extra_id_")
    };
    let beyond = ids
        .iter()
        .chain(stored[1 - side].added.0.iter().flat_map(|(_, all)| all).map(|(text, it)| (&**text, it["id"].clone())));
    for (token, id) in beyond.filter(|(token, id)| id.as_u64() >= Some(model.pieces.len() as u64) && !is_known(token)) {
        changes.add(|| Value::from(token).to_string(), if side == 0 { [None, Some(&id)] } else { [Some(&id), None] });
    }
    if changes.count > 0 {
        comparison.report(Severity::Error, files, &["vocab"], &changes.describe("token ids"));
        return Ok(false);
    }
    let (ids, mut scores) = (ids.clone(), stored[1 - side].scores.clone());
    scores.iter_mut().zip(&model.pieces).for_each(|((_, score), piece)| *score = piece.score.into());
    let stored = &mut stored[side];
    stored.merges.0.push(("tokenizer.model", if scores.is_empty() { merges(&model.pieces) } else { Texts::default() }));
    stored.vocabulary.0.push(("tokenizer.model", ids));
    (stored.scores, stored.charsmap) = (scores, Some(model.charsmap).filter(|it| !it.is_empty()));
    Ok(true)
}

/// Every way of making a piece from two others, in the order of the pieces.
fn merges(pieces: &[Piece]) -> Texts {
    let known: HashMap<&str, ()> = pieces.iter().map(|piece| (&*piece.text, ())).collect();
    let cuts = pieces
        .iter()
        .filter(|piece| piece.text.len() <= LONGEST_PIECE)
        .flat_map(|Piece { text, .. }| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
    cuts.filter(|(left, right)| known.contains_key(left) && known.contains_key(right))
        .map(|(left, right)| format!("{left} {right}"))
        .collect()
}
