# Preloads the ATB probe for the commands that this shell starts. See docs/reference/ascend.md.
#
#   source load_atb_probe.sh [--output DIR] [--config FILE] [--library PATH]
#
# NPU_PROBE_PYTHON names the Python that has npu_probe, if that is not python3.

if [ "${BASH_SOURCE:-}" = "$0" ]; then
    echo "Error: a script that is run cannot change its caller's environment. Use: source $0" >&2
    exit 2
fi

# An earlier load is undone in the subshell only, so a failure leaves this shell as it was.
if _npu_probe_atb_code=$(
    eval "${_npu_probe_atb_undo:-}"
    NPU_PROBE='' "${NPU_PROBE_PYTHON:-python3}" -m npu_probe.ascend.atb "$@"
); then
    eval "$_npu_probe_atb_code"
    unset _npu_probe_atb_code
else
    unset _npu_probe_atb_code
    return 2
fi
