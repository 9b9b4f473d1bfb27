name: modinspect
description: Run modinspect lint on PyTorch models, with annotations and a job summary.

inputs:
  args:
    description: Targets and options for `modinspect lint`. Without targets, the configured models.
    default: ""
  static:
    description: Read files only. Nothing from the checkout runs, and torch is not installed.
    default: "false"
  sarif-file:
    description: Also write SARIF to this file.
    default: ""
  working-directory:
    description: The folder to run in.
    default: .

# Inputs reach the scripts only as environment variables, so none can become code.
# `python -P` keeps files in the checkout from standing in for Python's own modules.
runs:
  using: composite
  steps:
    - name: Install modinspect
      shell: bash
      env:
        MODINSPECT_STATIC: ${{ inputs.static }}
      run: |
        install() { python -P -m pip install --quiet "$@"; }
        case "$MODINSPECT_STATIC" in
          false)
            install "$GITHUB_ACTION_PATH" ;;
          true)
            install --no-deps "$GITHUB_ACTION_PATH"
            python -P -c 'import importlib.metadata as m; print(*m.requires("modinspect"), sep="\n")' |
              grep -v -e '^torch' -e 'extra ==' > "$RUNNER_TEMP/modinspect.txt"
            install --no-warn-conflicts --requirement "$RUNNER_TEMP/modinspect.txt" ;;
          *)
            echo "::error title=modinspect::The input static takes true or false."
            exit 2 ;;
        esac
    - name: Lint
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        MODINSPECT_ARGS: ${{ inputs.args }}
        MODINSPECT_STATIC: ${{ inputs.static }}
        MODINSPECT_SARIF_FILE: ${{ inputs.sarif-file }}
      run: python -P -m modinspect.cli.action
