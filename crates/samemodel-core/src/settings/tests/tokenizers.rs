use super::*;

const WHOLE: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";

#[test]
fn slow_a_change_is_caught_across_versions() {
    for (family, file, pointer, value, says) in [
        ("llama", WHOLE, "/model/vocab/a", json!(1), "token ids"),
        ("llama", WHOLE, "/model/merges/1", json!(["b", "c"]), "merge 2"),
        ("llama", WHOLE, "/model/ignore_merges", json!(true), "ignore_merges"),
        ("llama", WHOLE, "/added_tokens/1/id", json!(9), "<|turn|>"),
        ("llama", WHOLE, "/added_tokens/1/special", json!(false), "special of"),
        ("llama", WHOLE, "/normalizer", json!({"type": "Lowercase"}), "normalizer"),
        ("llama", WHOLE, "/pre_tokenizer", Value::Null, "pre_tokenizer"),
        ("llama", WHOLE, "/pre_tokenizer/add_prefix_space", json!(true), "add_prefix_space"),
        ("llama", CONFIG, "/eos_token", json!("<|turn|>"), "eos_token"),
        ("llama", CONFIG, "/pad_token", json!("a"), "pad_token"),
        ("llama", CONFIG, "/add_bos_token", json!(true), "add_bos_token"),
        ("llama", CONFIG, "/padding_side", json!("left"), "padding_side"),
        ("llama", CONFIG, "/extra_special_tokens", json!(["a"]), "extra_special_tokens"),
        ("bert", WHOLE, "/model/vocab/cat", json!(6), "vocab.txt"),
        ("bert", WHOLE, "/normalizer/lowercase", json!(false), "lowercase"),
        ("bert", CONFIG, "/do_lower_case", json!(false), "do_lower_case"),
        ("bert", CONFIG, "/model_max_length", json!(1e30), "model_max_length"),
        ("t5", WHOLE, "/model/vocab/4/1", json!(-9.0), "token scores"),
        ("t5", WHOLE, "/post_processor", Value::Null, "post_processor"),
        ("t5", WHOLE, "/pre_tokenizer/pretokenizers/1/prepend_scheme", json!("never"), "pre_tokenizer"),
    ] {
        let old = Sample::fixture(&format!("old/{family}"));
        let new = Sample::fixture(&format!("new/{family}")).edited(file, pointer, Some(value));
        assert_differs(&old, &new, says);
        assert_differs(&new, &old, says);
    }
}

#[test]
fn the_older_files_are_read_in_place_of_tokenizer_json() {
    let (slow, new) = (|| Sample::fixture("old/llama").without(WHOLE), Sample::fixture("new/llama"));
    assert_alike(&slow(), &new);
    assert_alike(&slow().with("merges.txt", "\u{feff}#version: 0.2\r\na b\r\nab c\r\n"), &new);
    assert_differs(&slow().with("merges.txt", "ab c\na b\n"), &new, "merges differ in 2 places");
    assert_differs(&new, &slow().without("merges.txt"), "only the source has merges");
}

#[test]
fn a_spare_copy_that_both_sides_have_counts_too() {
    let old = || Sample::fixture("old/llama");
    assert_differs(&old(), &old().edited("vocab.json", "/a", Some(json!(3))), "vocab.json");
    assert_differs(&old(), &old().edited("special_tokens_map.json", "/eos_token", Some(json!("a"))), "eos_token");
}

#[test]
fn a_lost_tokenizer_fails_and_a_gained_one_warns() {
    let (whole, bare) = (Sample::fixture("new/bert"), Sample::fixture("new/bert").without(WHOLE));
    assert_differs(&whole, &bare, "lost the source's tokenizer");
    assert_only_warns(&bare, &whole, "the source has no tokenizer");
}

#[test]
fn a_template_may_move_but_not_change_or_vanish() {
    let (old, new) = (Sample::fixture("old/llama"), || Sample::fixture("new/llama"));
    let text = fs::read_to_string(new().0.path().join("chat_template.jinja")).unwrap();
    assert_alike(&old, &new().with("chat_template.jinja", (text.clone() + "\n").replace('\n', "\r\n")));
    assert_alike(&old, &new().with("chat_template.jinja", text.replace('\n', "\r")));
    assert_differs(&old, &new().with("chat_template.jinja", text + " "), "chat_template");
    assert_differs(&old, &new().without("chat_template.jinja"), "chat_template");
    assert_differs(&new().with("additional_chat_templates/tools.jinja", "x"), &old, "chat_template.tools");
}

#[test]
fn a_shifted_vocabulary_is_one_finding() {
    let words = |first: &str| {
        Sample::empty().with("vocab.txt", (0..30_000).fold(first.to_owned(), |text, n| text + &format!("w{n}\n")))
    };
    let errors = messages(&words(""), &words("new\n"), &[], Severity::Error);
    assert!(matches!(&errors[..], [only] if only.contains("30001 places") && only.len() < 400), "{errors:?}");
}

#[test]
fn a_binary_vocabulary_is_compared_by_bytes_or_said_not_to_be() {
    let binary = |content| Sample::empty().with("spiece.model", content);
    assert_alike(&binary("a"), &binary("a"));
    assert_differs(&binary("a"), &binary("b"), "spiece.model");
    assert_differs(&binary("a"), &Sample::empty().with("vocab.txt", "a"), "not read");
}
