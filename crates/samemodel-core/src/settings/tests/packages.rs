use samemodel_base::fault::Code;

use super::*;

#[test]
fn slow_saving_again_with_a_newer_transformers_changes_nothing() {
    for family in ["bert", "llama", "clip"] {
        assert_alike(&Sample::fixture(&format!("old/{family}")), &Sample::fixture(&format!("new/{family}")));
    }
}

#[test]
fn a_stage_that_saving_again_adds_is_shown_on_a_text() {
    assert_differs(&Sample::fixture("old/t5"), &Sample::fixture("new/t5"), r#""x =  1234" becomes"#);
}

#[test]
fn a_folder_of_weights_is_not_a_package() {
    let bare = Sample::empty().with("model.safetensors", "").with("convert.py", "");
    assert!(!is_package(&bare.folder()).unwrap());
    let findings = compare(&Sample::fixture("old/bert").folder(), &bare.folder(), &Allowances::default()).unwrap();
    assert!(matches!(&findings[..], [only] if only.severity == Severity::Error));
    assert!(is_settings_file("unet/config.json") && !is_settings_file("model.safetensors.index.json"));
}

#[test]
fn a_pipelines_components_are_compared() {
    const SCHEDULER: &str = "scheduler/scheduler_config.json";
    let pipeline = || {
        let index = json!({"scheduler": ["diffusers", "DDIMScheduler"], "unet": ["diffusers", "UNet2DModel"]});
        Sample::empty().with("model_index.json", index).with(SCHEDULER, json!({"_class_name": "DDIMScheduler"}))
    };
    let predicting = |what: &str| pipeline().edited(SCHEDULER, "/prediction_type", Some(what.into()));
    assert_alike(&pipeline(), &predicting("epsilon"));
    assert_differs(&predicting("v_prediction"), &pipeline(), "scheduler/scheduler_config.json: prediction_type");
    assert_differs(&pipeline(), &pipeline().without(SCHEDULER), "lost");
    let notes = messages(&pipeline(), &pipeline(), &[], Severity::Note);
    assert_eq!(notes, ["Settings compared: model_index.json, scheduler/scheduler_config.json."]);
}

#[test]
fn a_sentence_models_pooling_is_compared() {
    let pooled = |config| {
        let modules = json!([{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}, {"name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]);
        Sample::empty().with("modules.json", modules).with("1_Pooling/config.json", config)
    };
    assert_alike(&pooled(json!({})), &pooled(json!({"pooling_mode_lasttoken": false, "include_prompt": true})));
    assert_differs(&pooled(json!({})), &pooled(json!({"pooling_mode_cls_token": true})), "1_Pooling/config.json");
}

#[test]
fn an_adapters_targets_are_a_set() {
    let adapter = |targets: [&str; 2]| {
        Sample::empty().with("adapter_config.json", json!({"peft_type": "LORA", "target_modules": targets}))
    };
    assert_alike(&adapter(["q", "v"]), &adapter(["v", "q"]));
    let scaled = adapter(["q", "v"]).edited("adapter_config.json", "/use_rslora", Some(true.into()));
    assert_differs(&scaled, &adapter(["q", "v"]), "use_rslora");
}

#[test]
fn a_preprocessor_may_move_into_the_processors_file() {
    let old = Sample::empty()
        .with("preprocessor_config.json", json!({"feature_extractor_type": "ViTFeatureExtractor", "size": 32}));
    let image =
        json!({"image_processor_type": "ViTImageProcessorFast", "size": {"height": 32, "width": 32}, "resample": 2});
    assert_alike(&old, &Sample::empty().with("processor_config.json", json!({"image_processor": image})));
}

#[test]
fn custom_code_must_stay_as_it_is() {
    let config = || Sample::config(json!({"auto_map": {"AutoModel": "net.Net"}}));
    assert_differs(&config().with("net.py", "a"), &config().with("net.py", "b"), "net.py");
    assert_differs(&config().with("net.py", "a"), &config(), "lost the source's net.py");
    assert_alike(&config().with("train.py", "a"), &config());
}

#[test]
fn check_names_each_file_that_does_not_parse() {
    let faults = |sample: Sample| check(&sample.folder(), true).unwrap().faults;
    assert_eq!(faults(Sample::fixture("old/llama")), []);
    let findings = faults(Sample::config(json!([])).with("generation_config.json", "{\n,}"));
    assert!(
        matches!(&findings[..], [a, b] if a.message.contains("JSON object") && b.message.contains("line 2")),
        "{findings:?}"
    );
}

#[test]
fn a_component_cannot_lie_outside_the_package() {
    let sample = Sample::empty().with("modules.json", json!([{"name": "0", "path": "../other"}]));
    assert_eq!(compare(&sample.folder(), &sample.folder(), &Allowances::default()).unwrap_err().code, Code::PathEscape);
}

#[test]
fn slow_values_of_the_wrong_type_cause_no_panic() {
    let new = Sample::fixture("new/llama");
    for file in ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"] {
        let fields: value::Fields = serde_json::from_slice(&fs::read(new.0.path().join(file)).unwrap()).unwrap();
        for key in fields.keys().map(String::as_str).chain(["rope_scaling", "num_labels", "added_tokens_decoder"]) {
            for odd in [json!(u64::MAX), json!("x"), json!([[], 0]), json!({"full_attention": 0, "0": {"content": ""}})]
            {
                let odd = Sample::fixture("new/llama").edited(file, &format!("/{key}"), Some(odd));
                match compare(&Sample::fixture("old/llama").folder(), &odd.folder(), &Allowances::default()) {
                    Ok(findings) => assert!(!findings.is_empty()),
                    Err(fault) => assert!(fault.message.contains(file)),
                }
            }
        }
    }
}

#[test]
fn an_adapters_base_may_move_but_not_change() {
    let on = |base: &str| {
        Sample::empty().with("adapter_config.json", json!({"peft_type": "LORA", "base_model_name_or_path": base}))
    };
    assert_alike(&on("acme/small"), &on("/models/small/"));
    assert_differs(&on("acme/small"), &on("acme/small-instruct"), "--ignore-setting base_model_name_or_path");
}
