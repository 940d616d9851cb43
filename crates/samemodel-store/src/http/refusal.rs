//! What a refusal means, and what the user can do about it.

use samemodel_base::fault::{Code, Fault};

use super::{Client, Reply};

/// Explains an answer that is no success. `subject` names what was asked for.
pub fn refusal(client: &Client, reply: &Reply, subject: &str) -> Fault {
    let settings = &client.settings;
    let (is_hub, has_token) = (settings.is_hub(&reply.url), settings.token_for(&reply.url).is_some());
    let said = settings.redact(reply.header("x-error-message").unwrap_or_default());
    let sign_in = match (settings.may_sign_in, settings.withholds_token) {
        (false, _) => "run samemodel on your own machine, since this server reads only public repositories",
        (true, true) => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN",
        (true, false) => "set HF_TOKEN or run `hf auth login`",
    };
    let (code, problem) = match (reply.status(), reply.header("x-error-code").filter(|_| is_hub)) {
        (_, Some("GatedRepo")) if has_token => (
            Code::Gated,
            "the repository is gated, and your token's account has no access. Ask for it on the model's page".into(),
        ),
        (_, Some("GatedRepo")) => {
            (Code::Gated, format!("the repository is gated. Accept its terms on the model's page, then {sign_in}"))
        }
        (_, Some("RevisionNotFound")) => {
            (Code::NoRevision, "there is no such branch, tag or commit. Check its name".into())
        }
        (401, _) if has_token && said.starts_with("Invalid credentials") => (
            Code::BadToken,
            format!("the Hub rejects your token, which may have expired. Make a new one, then {sign_in}"),
        ),
        (401, _) | (_, Some("RepoNotFound")) if has_token => {
            (Code::NoRepository, "there is no such repository, or none that your token may read. Check its name".into())
        }
        (401, _) | (_, Some("RepoNotFound")) if is_hub => {
            (Code::NoRepository, format!("the repository is private or does not exist. Check its name, or {sign_in}"))
        }
        (404 | 410, _) => (Code::NotFound, "it does not exist. Check the address".into()),
        (status, _) => {
            let (origin, said) = (reply.url.origin().ascii_serialization(), format!("{status} {said:.200}"));
            (
                Code::Refused,
                format!("{origin} answered {}. Check that you may read it", said.trim_end_matches([' ', '.'])),
            )
        }
    };
    Fault::error(code, format!("{subject}: {problem}."))
}
