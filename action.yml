name: samemodel
description: Proves that an export is the same model as its source, and writes the report to the job's summary
inputs:
  source:
    description: The original, as a path or an address
    required: true
  export:
    description: The converted model
    required: true
  options:
    description: Further flags of `samemodel compare`, split at white space
    default: ""
outputs:
  verdict:
    description: identical, equivalent, close, different, broken or error
    value: ${{ steps.compare.outputs.verdict }}
runs:
  using: composite
  steps:
    - name: Install samemodel, unless it is on PATH
      shell: bash
      run: command -v samemodel || cargo install --locked --path "$GITHUB_ACTION_PATH/crates/samemodel"
    - id: compare
      shell: bash
      # Inputs go through the environment, so that none is read as a command.
      env:
        SOURCE: ${{ inputs.source }}
        EXPORT: ${{ inputs.export }}
        OPTIONS: ${{ inputs.options }}
      run: |
        read -rd '' -a options <<<"$OPTIONS" || true
        status=0
        report=$(samemodel compare --markdown "${options[@]}" -- "$SOURCE" "$EXPORT") || status=$?
        printf '%s\n' "$report" | tee -a "$GITHUB_STEP_SUMMARY"
        verdict=$(sed -n '3s/.*\*\*\([a-z]*\)\*\*\.$/\1/p' <<<"$report")
        echo "verdict=${verdict:-error}" >>"$GITHUB_OUTPUT"
        exit "$status"
