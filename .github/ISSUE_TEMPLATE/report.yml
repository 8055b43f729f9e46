name: Report
description: Something fails, is wrong or is slow; or you have run the checks on a GPU.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you ran, what you expected, and the whole message. For a call, give its shapes, dtype and options.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of doctor
      description: Run `flash-attn-hip doctor`. If the build fails, paste the output of `rocminfo`, or on Windows that of `hipInfo`.
      render: text
    validations:
      required: true
  - type: textarea
    id: gpu-check
    attributes:
      label: Report of scripts/gpu-check
      description: If a GPU is involved, run `python scripts/gpu-check` in a checkout, and paste or attach `gpu-check.md`. It takes at most 8 minutes, and sends nothing anywhere.
