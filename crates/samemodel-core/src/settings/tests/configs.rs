use super::*;

fn typed(model_type: &str, mut config: Value) -> Sample {
    config["model_type"] = model_type.into();
    Sample::config(config)
}

#[test]
fn slow_a_change_is_caught_across_versions() {
    for (family, file, pointer, value, says) in [
        ("llama", "config.json", "/rope_parameters/rope_theta", Some(json!(1e4)), "rope_theta"),
        ("llama", "config.json", "/rope_parameters/rope_theta", None, "rope_theta"),
        ("llama", "config.json", "/rope_parameters/factor", Some(json!(4)), "factor"),
        ("llama", "config.json", "/rope_parameters/rope_type", Some(json!("dynamic")), "rope_type"),
        ("llama", "config.json", "/head_dim", Some(json!(128)), "head_dim"),
        ("llama", "generation_config.json", "/eos_token_id", Some(json!(6)), "eos_token_id"),
        ("llama", "generation_config.json", "/temperature", None, "temperature"),
        ("llama", "generation_config.json", "/top_p", Some(json!(0.9)), "top_p"),
        ("bert", "config.json", "/id2label/1", Some(json!("maybe")), "id2label.1"),
        ("bert", "config.json", "/id2label", None, "id2label.0"),
        ("bert", "config.json", "/is_decoder", Some(json!(true)), "is_decoder"),
        ("t5", "config.json", "/scale_decoder_outputs", Some(json!(true)), "tie_word_embeddings"),
        ("clip", "config.json", "/text_config/hidden_size", None, "text_config.hidden_size"),
        ("clip", "config.json", "/vision_config/hidden_act", Some(json!("gelu")), "vision_config.hidden_act"),
        ("clip", "preprocessor_config.json", "/image_mean/0", Some(json!(0.5)), "image_mean"),
        ("clip", "preprocessor_config.json", "/size", None, "size.shortest_edge"),
    ] {
        let old = Sample::fixture(&format!("old/{family}"));
        let new = Sample::fixture(&format!("new/{family}")).edited(file, pointer, value);
        assert_differs(&old, &new, says);
        assert_differs(&new, &old, says);
    }
}

#[test]
fn spellings_of_one_meaning_are_alike() {
    for (model_type, a, b) in [
        (
            "llama",
            json!({"rope_theta": 5e5, "_name_or_path": "x"}),
            json!({"rope_theta": 500_000, "rope_scaling": null}),
        ),
        ("llama", json!({}), json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}})),
        (
            "llama",
            json!({"num_attention_heads": 4}),
            json!({"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 1024}),
        ),
        ("llama", json!({"eos_token_id": [2]}), json!({"eos_token_id": 2})),
        ("gpt_neox", json!({"rotary_pct": 0.5}), json!({"rope_parameters": {"partial_rotary_factor": 0.5}})),
        ("gpt2", json!({"n_embd": 8}), json!({"hidden_size": 8})),
        (
            "qwen2",
            json!({"use_sliding_window": false, "sliding_window": 9}),
            json!({"use_sliding_window": false, "sliding_window": null}),
        ),
        ("qwen2_vl", json!({"hidden_size": 8}), json!({"text_config": {"hidden_size": 8}})),
        ("bert", json!({"num_labels": 1}), json!({"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}})),
        (
            "gemma3_text",
            json!({"rope_theta": 7, "rope_local_base_freq": 5}),
            json!({"rope_parameters": {"full_attention": {"rope_theta": 7}, "sliding_attention": {"rope_theta": 5}}}),
        ),
    ] {
        assert_alike(&typed(model_type, a), &typed(model_type, b));
    }
}

#[test]
fn a_key_on_one_side_is_held_against_the_default() {
    for (model_type, config, says) in [
        ("llama", json!({"rms_norm_eps": 1e-5}), "defaults to 1e-6"),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": 2}}), "factor"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "bits"),
        ("mistral", json!({"sliding_window": null}), "defaults to 4096"),
        ("qwen2_vl", json!({"text_config": {"hidden_size": 8}}), "hidden_size"),
        ("home-made", json!({"rms_norm_eps": 1e-5}), "rms_norm_eps"),
        ("home-made", json!({"rope_theta": 1e4}), "rope_theta"),
    ] {
        assert_differs(&typed(model_type, config), &typed(model_type, json!({})), says);
    }
}

#[test]
fn a_key_dropped_from_text_config_is_not_made_good_by_the_top_level() {
    let source = typed("llava", json!({"vocab_size": 9, "text_config": {"model_type": "llama", "vocab_size": 9}}));
    let export = typed("llava", json!({"vocab_size": 9, "text_config": {"model_type": "llama"}}));
    assert_differs(&source, &export, "text_config.vocab_size");
}

#[test]
fn a_key_that_transformers_never_reads_may_be_dropped_but_not_changed() {
    let with = |value| typed("llama", json!({"our_own": value}));
    assert_alike(&with(1), &typed("llama", json!({})));
    assert_differs(&typed("llama", json!({})), &typed("llama", json!({"is_causal": false})), "is_causal");
    assert_differs(&with(1), &with(2), "config.json: our_own is 1 in the source and 2 in the export");
}

#[test]
fn a_changed_dtype_is_left_to_the_tensors() {
    assert_alike(&typed("llama", json!({"torch_dtype": "float32"})), &typed("llama", json!({"dtype": "float16"})));
}

#[test]
fn generation_keys_may_move_but_not_vanish() {
    let old = typed("bart", json!({"num_beams": 4, "eos_token_id": 5}));
    let new = || typed("bart", json!({"eos_token_id": 5}));
    let ids = json!({"num_beams": 4, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 5});
    assert_alike(&old, &new().with("generation_config.json", ids));
    assert_differs(&old, &new(), "num_beams");
    assert_differs(
        &Sample::fixture("new/llama"),
        &Sample::fixture("new/llama").without("generation_config.json"),
        "do_sample",
    );
}

#[test]
fn a_thousand_changed_labels_make_a_short_list() {
    let labels =
        |word: &str| typed("vit", json!({"id2label": (0..1000).map(|id| (id.to_string(), word)).collect::<Value>()}));
    assert_eq!(messages(&labels("cat"), &labels("dog"), &[], Severity::Error).len(), 6);
}

#[test]
fn a_key_is_ignored_under_any_of_its_names() {
    let config = |n| typed("llava", json!({"text_config": {"rope_theta": n, "rope_scaling": {"factor": n}}}));
    let errors = |ignored: &[&str]| messages(&config(1), &config(2), ignored, Severity::Error).len();
    for one in ["rope_theta", "text_config.rope_theta", "rope_parameters.rope_theta", "rope_scaling", "*theta"] {
        assert_eq!(errors(&[one]), 1, "{one}");
    }
    assert_eq!([errors(&["rope_parameters"]), errors(&["vision_config.rope_theta"])], [0, 2]);
    let warnings = messages(&config(1), &config(1), &["rope_theta", "rope_thetta"], Severity::Warning);
    assert!(matches!(&warnings[..], [only] if only.contains("rope_thetta")), "{warnings:?}");
}

#[test]
fn the_tie_flag_falls_back_on_the_model_type() {
    let flag = |sample: Sample| {
        let config = serde_json::from_str(&sample.folder().open("config.json").ok()?.read_text().unwrap()).unwrap();
        config::head_tie(&config).map(|flag| (flag.tied, flag.explicit))
    };
    assert_eq!(flag(typed("llama", json!({"tie_word_embeddings": true}))), Some((true, true)));
    assert_eq!(flag(typed("llama", json!({}))), Some((false, false)));
    assert_eq!(flag(typed("gpt2", json!({}))), Some((true, false)));
    assert_eq!(
        [flag(typed("home-made", json!({}))), flag(Sample::empty()), flag(Sample::fixture("new/t5"))],
        [None; 3]
    );
}
