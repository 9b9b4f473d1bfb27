- id: modinspect
  name: modinspect (model files)
  description: Check staged model files without running anything from them.
  entry: modinspect lint --static
  language: python
  files: '(\.(pt|pt2|pth|pth?\.tar|ckpt|safetensors)|(^|/)[^/]*model[^/]*\.bin)$'
  require_serial: true

- id: modinspect-project
  name: modinspect (configured models)
  description: Run the models in pyproject.toml, with the modinspect of your own environment.
  entry: modinspect lint
  language: system
  files: '\.(py|toml|json|pt|pt2|pth|ckpt|safetensors|bin)$'
  pass_filenames: false
