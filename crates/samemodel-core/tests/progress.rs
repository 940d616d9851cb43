//! Watching and cancelling a job through the public API.

use samemodel_core::{CompareOptions, Report, Verdict, compare};

fn compare_case(name: &str, options: &CompareOptions) -> Report {
    let case = format!("{}/../../tests/cases/{name}", env!("CARGO_MANIFEST_DIR"));
    compare(format!("{case}/a.pt"), format!("{case}/b.safetensors"), options)
}

#[test]
fn names_are_judged_before_any_weights_are_read() {
    let options = CompareOptions::default();
    options.progress.cancel();
    let report = compare_case("ties/untied-weight-dropped", &options);
    assert_eq!((report.verdict, options.progress.done(), options.progress.failed_on_headers()), (Verdict::Error, 0, 3));
}

#[test]
fn a_finished_job_has_done_all_of_its_work() {
    let options = CompareOptions::default();
    assert_eq!(compare_case("ties/untied-weight-dropped", &options).verdict, Verdict::Different);
    assert!(options.progress.total() > 0);
    assert_eq!(options.progress.done(), options.progress.total());
}
