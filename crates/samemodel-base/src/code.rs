//! Every kind of finding. docs/codes.md is written from this list.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! codes {
    ($($topic:literal { $($variant:ident = $name:literal: $meaning:literal,)* })*) => {
        /// What a finding is about. Its name in JSON is stable.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[doc = $meaning] #[serde(rename = $name)] $variant,)*)*
        }

        impl Code {
            /// Each topic, with its codes and their meanings.
            #[doc(hidden)]
            pub const BY_TOPIC: &[(&str, &[(Self, &str)])] = &[$(($topic, &[$((Self::$variant, $meaning)),*])),*];

            /// As it is spelled in JSON, such as `not-loaded`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $($(Self::$variant => $name,)*)*
                }
            }
        }
    };
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl PartialEq<&str> for Code {
    fn eq(&self, name: &&str) -> bool {
        self.as_str() == *name
    }
}

codes! {
    "The call, the machine and the network" {
        Usage = "usage": "The call is wrong.",
        Bug = "bug": "samemodel failed on this input.",
        Cancelled = "cancelled": "The job was cancelled.",
        Limit = "limit": "A file asks for more than a stated limit.",
        Io = "io": "A file could not be read.",
        NotFound = "not-found": "A file or an address does not exist.",
        Changed = "changed": "A file changed while it was read.",
        Output = "output": "A file that was asked for cannot be written.",
        Network = "network": "A server gave no usable answer.",
        Refused = "refused": "A server refused the request.",
        Denied = "denied": "An object store refused the credentials.",
        NoCredentials = "no-credentials": "No credentials for an object store were found.",
        BadToken = "bad-token": "The Hub's token is malformed or rejected.",
        Gated = "gated": "The repository's terms have not been accepted.",
        NoRepository = "no-repository": "The repository is private or does not exist.",
        NoRevision = "no-revision": "The branch, tag or commit does not exist.",
        Offline = "offline": "The Hub is needed, and `HF_HUB_OFFLINE` is set.",
        Cache = "cache": "A file in the Hub's cache does not have the Hub's hash.",
        PartialCache = "partial-cache": "Offline, only the files that happen to be cached were read.",
        SameSha256 = "same-sha256": "Tensors were not downloaded, since the Hub gives both files one hash.",
        Strict = "strict": "`--strict` allows no warning.",
        Require = "require": "`--require` asks for a stronger verdict.",
        UnusedPattern = "unused-pattern": "A pattern matches nothing.",
        ComparedWithItself = "compared-with-itself": "Both sides are one path.",
        NothingCompared = "nothing-compared": "No value was compared.",
        NothingChecked = "nothing-checked": "The model holds no tensors.",
        Advice = "advice": "A flag that would settle the findings above it.",
    }
    "Files" {
        Truncated = "truncated": "A file ends too soon.",
        Damaged = "damaged": "A file breaks the rules of its format.",
        Checksum = "checksum": "Stored bytes do not have their checksum.",
        NotAModel = "not-a-model": "A file is empty, a web page or a Git LFS pointer.",
        Unsupported = "unsupported": "A format or a feature is not read.",
        Encoding = "encoding": "A text file is not UTF-8, or has a byte order mark that its loader misreads.",
        BadJson = "bad-json": "A file is not valid JSON.",
        PathEscape = "path-escape": "A file names a path outside its folder.",
        DuplicateName = "duplicate-name": "Two tensors or records have one name.",
        NoWeights = "no-weights": "A folder holds no weight files.",
        NoVariant = "no-variant": "The variant that is asked for, or the default one, is not there.",
        SeveralCheckpoints = "several-checkpoints": "A folder holds several checkpoints, and none was chosen.",
        SeveralGraphs = "several-graphs": "A folder holds several ONNX models, and none was chosen.",
        SeveralModels = "several-models": "A folder holds several GGUF models, and none was chosen.",
        SkippedFile = "skipped-file": "A weights file was not read.",
        LostShard = "lost-shard": "A shard, or the index of some, is missing.",
        WrongShard = "wrong-shard": "A shard does not hold what its index or its siblings say.",
        Unlisted = "unlisted": "A shard holds tensors that its index does not list.",
        StaleIndex = "stale-index": "An index does not list all that its shards hold.",
        IndexMetadata = "index-metadata": "An index lacks the `metadata` that its loader needs.",
        StaleWeights = "stale-weights": "A folder holds two copies of the weights.",
        LostSideFile = "lost-side-file": "A file with an ONNX model's weights is missing.",
        Chunks = "chunks": "The chunks of a distributed checkpoint do not cover a tensor.",
        Replicas = "replicas": "Two ranks hold other values for one chunk.",
        UncountedRanks = "uncounted-ranks": "The number of ranks could not be confirmed.",
    }
    "Loading" {
        NotLoaded = "not-loaded": "The loader would fail, or leave a weight at its random start.",
        NotRead = "not-read": "The loader passes over a stored tensor.",
        NotChecked = "not-checked": "Whether the loader finds all that it needs is not known.",
        WrongShape = "wrong-shape": "A tensor does not have the shape that the config implies.",
        NoRoom = "no-room": "The config has no room for a stored layer.",
        UnknownNames = "unknown-names": "It is not known whether the loader reads the export's names.",
        Wrapper = "wrapper": "Names keep a training wrapper, such as `module.`.",
        DroppedOnLoading = "dropped-on-loading": "One side alone has tensors that the loader does without.",
        LostCode = "lost-code": "A file that `auto_map` names is missing.",
        LostComponent = "lost-component": "A folder that `model_index.json` names is missing.",
        TokenId = "token-id": "A token id is past the embedding.",
        TieFlag = "tie-flag": "`tie_word_embeddings` contradicts the tensors.",
        Buffer = "buffer": "A live model's buffer is not what its config builds.",
        MetaTensor = "meta-tensor": "A tensor was saved without values.",
        Placeholder = "placeholder": "A tensor is an empty stand-in, or a command lacks a placeholder.",
        Nan = "nan": "A tensor holds NaN.",
        Infinity = "infinity": "A tensor holds infinity.",
        Zeros = "zeros": "A matrix is all zeros.",
    }
    "Names" {
        Missing = "missing": "A tensor or a row is only in the source.",
        Extra = "extra": "A tensor or a row is only in the export.",
        Prefix = "prefix": "A prefix was added or removed.",
        Steps = "steps": "The steps from source to export, counted.",
        Tie = "tie": "A tied weight is stored once, or could not be tied.",
        WeightSet = "weight-set": "Which of a checkpoint's sets of weights was compared.",
        NoSuchKey = "no-such-key": "Nothing is under `--source-key` or `--export-key`.",
        NotState = "not-state": "Tensors that no state dict holds were not counted.",
        BadRule = "bad-rule": "A rule cannot be applied.",
        BadRules = "bad-rules": "A rules file cannot be read.",
        UnusedRule = "unused-rule": "A rule matches no tensor.",
        ProposedRule = "proposed-rule": "A rule that would explain unpaired tensors.",
        Rules = "rules": "What the proposed rules explain, or where they were saved.",
        BreaksPattern = "breaks-pattern": "A layer goes against the rule of the others.",
        Layout = "layout": "A tensor is not in the layout that its reader expects.",
        Adapter = "adapter": "An adapter does not fit the source.",
    }
    "Values" {
        Different = "different": "Values differ, for no known cause.",
        Unread = "unread": "A tensor's values cannot be read.",
        Swapped = "swapped": "It is another tensor of the source.",
        Transposed = "transposed": "Its axes were exchanged.",
        Reordered = "reordered": "The same values in another order.",
        Reshaped = "reshaped": "The same values in another shape.",
        Padded = "padded": "The source with rows added.",
        Cropped = "cropped": "The source with rows cut off.",
        Zeroed = "zeroed": "All zeros, or zero over one long run.",
        Overflow = "overflow": "Values too large for the narrower type.",
        NonFinite = "non-finite": "NaN or infinite values where there should be none.",
        Scaled = "scaled": "The source times one constant.",
        Shifted = "shifted": "The source plus one constant.",
        Unrelated = "unrelated": "Uncorrelated, as if initialised again.",
        FewElements = "few-elements": "Changed in a few places.",
        RoundedTowardZero = "rounded-toward-zero": "Cast with the extra bits cut off.",
        Rounded = "rounded": "Cast, and correctly rounded.",
        Quantized = "quantized": "Quantised, as near as the type can be expected to get.",
        Drift = "drift": "Changed slightly everywhere, as by training.",
        Tolerance = "tolerance": "The tolerance in force, or the smallest that would pass.",
        Quantization = "quantization": "The model is quantised: how, or why its config and tensors cannot be decoded.",
        QuantizationLimit = "quantization-limit": "What a pass of quantised weights does not prove.",
        ActivationScales = "activation-scales": "The scales of quantised activations are wrong or unchecked.",
    }
    "Settings" {
        Setting = "setting": "A setting differs, or cannot be loaded.",
        Tokenizer = "tokenizer": "The tokenizers differ, or one cannot be read.",
        Respelled = "respelled": "A tokenizer's stage is written otherwise and acts alike.",
        SettingsCompared = "settings-compared": "The settings files that were compared.",
        SettingsSkipped = "settings-skipped": "Settings were not compared.",
    }
    "GGUF and ONNX" {
        Gguf = "gguf": "What the conversion to GGUF does by itself.",
        GgufMetadata = "gguf-metadata": "GGUF metadata is wrong or missing.",
        UnknownArchitecture = "unknown-architecture": "The GGUF architecture is not known.",
        Trimmed = "trimmed": "Rows of the embedding were left out.",
        Graph = "graph": "How two graphs compare, or what a comparison of weights leaves open.",
        InvalidGraph = "invalid-graph": "A graph breaks the rules of ONNX.",
        UnusedWeight = "unused-weight": "No node reads a weight.",
        ByContent = "by-content": "Only their values pair some tensors, and another pairing is possible.",
        Unproved = "unproved": "It is not known how the exporter computed a constant.",
        Fold = "fold": "A normalisation was folded into a weight.",
        Cast = "cast": "The model was cast before a fold.",
        ZeroBias = "zero-bias": "A bias of zeros is on one side alone.",
    }
    "`parity`" {
        NoEngine = "no-engine": "The program that runs the model was not found.",
        EngineLimit = "engine-limit": "The engine cannot run this model.",
        Misfit = "misfit": "A recording does not fit the graph.",
        NoInputs = "no-inputs": "No values can be made up for an input.",
        Unsteady = "unsteady": "A recording answers one input in two ways.",
        ExchangedInputs = "exchanged-inputs": "The model reads two inputs in each other's place.",
        RunFails = "run-fails": "A model fails to run.",
        ReferenceFails = "reference-fails": "The reference fails to run.",
        BakedSize = "baked-size": "The graph has a size built in that it declares as free.",
        OneSize = "one-size": "Only one size of input was run.",
        SizeLimit = "size-limit": "Smaller sizes were run than usual.",
        MildInputs = "mild-inputs": "Only mild inputs could be run.",
        Runs = "runs": "What was run.",
        Divergence = "divergence": "The first node or layer at which two models part, or the tokens at which they differ most.",
        RemoteCode = "remote-code": "The model has code of its own, which was not run.",
        Prompt = "prompt": "A chat becomes another prompt.",
        Tokens = "tokens": "A text becomes other token ids.",
        Logits = "logits": "The predictions differ by more than rounding explains.",
        Outputs = "outputs": "The outputs differ by more than rounding explains.",
        Stops = "stops": "Generation stops at other tokens.",
        FirstStage = "first-stage": "The first stage at which two models part.",
        StageSkipped = "stage-skipped": "A stage or a setting was not tried.",
        Distance = "distance": "How far the outputs are apart.",
        QuantizationCost = "quantization-cost": "How much of that the rounding of weights causes.",
        Loaded = "loaded": "The weights that `export_onnx` loaded.",
    }
    "`reload` and `resume`" {
        Command = "command": "The command cannot be started.",
        CommandFailed = "command-failed": "The command failed.",
        Timeout = "timeout": "The command timed out.",
        InputAltered = "input-altered": "The command changed one of its inputs.",
        WorkFolder = "work-folder": "Where the results and logs are kept.",
        ReadsExpected = "reads-expected": "The command is given the expected file.",
        SameFile = "same-file": "The output is the expected file itself.",
        NoOutput = "no-output": "The command wrote no predictions.",
        UnclearOutput = "unclear-output": "It is not clear which file holds the predictions.",
        Empty = "empty": "A file holds no prediction.",
        BadCsv = "bad-csv": "A table has ragged rows or is not valid CSV.",
        Header = "header": "A first row may be a header or an answer.",
        Units = "units": "The units of a column differ.",
        BlankLines = "blank-lines": "Blank lines may be empty answers.",
        NoId = "no-id": "A row has no id.",
        DuplicateId = "duplicate-id": "Two rows have one id.",
        Ids = "ids": "Only one file has ids.",
        Order = "order": "The rows are in another order.",
        NoField = "no-field": "`--field` matches nothing.",
        NoAnswers = "no-answers": "The answers are NaN or blank throughout.",
        Answers = "answers": "How many answers differ.",
        Rows = "rows": "How the rows were paired.",
        Metadata = "metadata": "What stands beside the rows differs.",
        NothingSaved = "nothing-saved": "A run saved no checkpoint.",
        NoTraining = "no-training": "A run did not train.",
        CheckpointUnused = "checkpoint-unused": "The command does not read its checkpoint.",
        NotDeterministic = "not-deterministic": "Two uninterrupted runs differ.",
        NotRestored = "not-restored": "The state that resuming lost.",
        Drifted = "drifted": "What changed as a consequence.",
        State = "state": "The result for each kind of training state.",
        Assert = "assert": "An `--assert` does not hold.",
        Bookkeeping = "bookkeeping": "Logs and notes that count for nothing.",
        Skipped = "skipped": "A step that was left out.",
    }
    "`pr`" {
        Merge = "merge": "Whether the pull request is safe to merge.",
        NoPullRequest = "no-pull-request": "There is no such pull request.",
        NoCommonCommit = "no-common-commit": "The pull request shares no commit with its base.",
        Commit = "commit": "The commits that were compared.",
        Status = "status": "The pull request is closed, merged or a draft.",
        BaseMoved = "base-moved": "The base branch has moved on.",
        Conflict = "conflict": "The pull request conflicts with its base.",
        NothingConverted = "nothing-converted": "The pull request converts no weights.",
        NotSafetensors = "not-safetensors": "A file that is named safetensors is not.",
        ForeignShard = "foreign-shard": "An index lists a file that is not one of its shards.",
        UncheckedFile = "unchecked-file": "The pull request changes a file that nothing vouches for.",
        ReplacesWeights = "replaces-weights": "The base branch has these files with other weights.",
    }
    "Receipts and parts" {
        Receipt = "receipt": "What a receipt records.",
        BadReceipt = "bad-receipt": "A file is no receipt that can be read.",
        EditedReceipt = "edited-receipt": "A receipt contradicts itself.",
        FailedReceipt = "failed-receipt": "A receipt records a check that did not pass.",
        NoFingerprint = "no-fingerprint": "A receipt has no fingerprint of the model.",
        Fingerprint = "fingerprint": "A copy does not have the receipt's fingerprint.",
        Values = "values": "A copy's plain values are not the receipt's.",
        AddedFile = "added-file": "A file is not in the receipt.",
        ChangedFile = "changed-file": "A file has changed.",
        MissingFile = "missing-file": "A file is gone.",
        MissingSource = "missing-source": "The source is gone, so it was not checked.",
        RemoteSource = "remote-source": "The source is remote, and was not read again.",
        NoSource = "no-source": "A conversion has no source.",
        UncoveredFile = "uncovered-file": "A file could not be put in the receipt.",
        Part = "part": "This is one part, and no verdict.",
        NotAPart = "not-a-part": "A file is not the report of a part.",
        PartFailed = "part-failed": "A part did not run to the end.",
        PartDamaged = "part-damaged": "A part's report is not whole.",
        PartMismatch = "part-mismatch": "The parts are not of one comparison.",
        PartMissing = "part-missing": "A part is missing.",
        PartRepeated = "part-repeated": "A part is given twice.",
        PartVersion = "part-version": "A part is from another version.",
    }
}
