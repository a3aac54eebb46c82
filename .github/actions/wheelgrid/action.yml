name: Set up wheelgrid
description: Installs wheelgrid, and names the matrix file and the run folder for the job's later steps.

inputs:
  requirement:
    description: Where pip gets wheelgrid, in place of the default below.
    required: false

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.12"
    - name: Install wheelgrid
      shell: bash
      env:
        GIVEN: ${{ inputs.requirement }}
        # An address or a path, never the bare name: on a public index that may be anyone's.
        DEFAULT: "."
      run: |
        requirement=${GIVEN:-$DEFAULT}
        : "${requirement:?set the repository variable WHEELGRID_REQUIREMENT to git+https://HOST/PATH@COMMIT}"
        python -m venv "$RUNNER_TEMP/wheelgrid"
        "$RUNNER_TEMP/wheelgrid/bin/pip" install --quiet "$requirement"
        echo "$RUNNER_TEMP/wheelgrid/bin" >>"$GITHUB_PATH"
    - name: Name the matrix file and the run folder
      shell: bash
      env:
        MATRIX: "matrices/ops-nightly.toml"
      run: |
        echo "WHEELGRID_MATRIX=$MATRIX" >>"$GITHUB_ENV"
        echo "WHEELGRID_RUN=$RUNNER_TEMP/run" >>"$GITHUB_ENV"
