# Gives LD_PRELOAD, ATB_OUTPUT_DIR and ATB_DUMP_CONFIG the state that they had before load_atb_probe.sh.
#
#   source unload_atb_probe.sh

if [ "${BASH_SOURCE:-}" = "$0" ]; then
    echo "Error: a script that is run cannot change its caller's environment. Use: source $0" >&2
    exit 2
fi

if [ -n "${_npu_probe_atb_undo:-}" ]; then
    eval "$_npu_probe_atb_undo"
    unset _npu_probe_atb_undo
else
    echo "npu_probe: this shell has not loaded the ATB probe, so nothing was changed." >&2
fi
