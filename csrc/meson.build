native_include = include_directories('.')
system_deps = [dependency('threads'), dependency('dl')]

native_sources = files(
  'engines/fixed_shapes.cc',
  'engines/float_io.cc',
  'engines/indices.cc',
  'engines/litert/adapter.cc',
  'engines/litert/api.cc',
  'engines/litert/copy_outputs.cc',
  'engines/litert/plan.cc',
  'engines/litert/variables.cc',
  'engines/litert/weight_cache.cc',
  'engines/onert/adapter.cc',
  'engines/onert/api.cc',
  'engines/onert/contents.cc',
  'engines/onert/messages.cc',
  'engines/onert/session.cc',
  'engines/onnxruntime/adapter.cc',
  'engines/onnxruntime/api.cc',
  'engines/onnxruntime/helpers.cc',
  'engines/onnxruntime/per_shape.cc',
  'engines/onnxruntime/providers.cc',
  'engines/onnxruntime/session.cc',
  'engines/onnxruntime/values.cc',
  'engines/openvino/adapter.cc',
  'engines/openvino/api.cc',
  'engines/openvino/reader.cc',
  'engines/registry.cc',
  'formats/onnx.cc',
  'formats/onnx_shapes.cc',
  'formats/tflite.cc',
  'formats/weight_files.cc',
  'scheduler/executor.cc',
  'scheduler/layout.cc',
  'scheduler/policy.cc',
  'scheduler/pool.cc',
  'scheduler/rows.cc',
  'scheduler/shape_guard.cc',
  'scheduler/threads.cc',
  'scheduler/wakeups.cc',
  'scheduler/workers.cc',
  'support/child_process.cc',
  'support/environment.cc',
  'support/error.cc',
  'support/library.cc',
  'support/platform.cc',
  'support/process.cc',
  'support/tensor.cc',
  'worker/channel.cc',
  'worker/empty_axes.cc',
  'worker/isolated.cc',
  'worker/protocol.cc',
  'worker/supervisor.cc',
)

# One shared library, so that process-wide state exists once for all extension modules.
native = shared_library(
  'asyncnnfw',
  native_sources,
  cpp_args: ['-fno-semantic-interposition'],
  dependencies: system_deps,
  install: true,
  install_dir: package_dir,
  install_tag: 'runtime',
)
native_dep = declare_dependency(
  link_with: native,
  include_directories: native_include,
  dependencies: system_deps,
)

executable(
  'asyncnnfw-worker',
  ['worker/main.cc', 'worker/serve.cc'],
  dependencies: native_dep,
  install: true,
  install_dir: package_dir,
  install_rpath: '$ORIGIN',
  install_tag: 'runtime',
)

subdir('engines/armnn')
