project(
  'asyncnnfw',
  'c',
  'cpp',
  'cython',
  version: '0.3.0',
  meson_version: '>=1.2',
  default_options: ['cpp_std=c++20', 'warning_level=1'],
)

compiler = meson.get_compiler('cpp')
fs = import('fs')
py = import('python').find_installation(pure: false)
package_dir = py.get_install_dir() / 'asyncnnfw'

subdir('csrc')

numpy_include = run_command(
  py, '-c', 'import numpy; print(numpy.get_include())', check: true,
).stdout().strip()

# Cython's output is mostly calls of Python's own functions, and is slow to optimize. So only the
# modules that each request passes through get much of that.
foreach level, modules : {
  '-O2': ['_runtime/calls', '_runtime/pool'],
  '-O1': [
    '_tensors/arrays',
    '_tensors/outputs',
    '_tensors/quick',
    '_models/protobuf',
    '_streaming/buffers',
    '_streaming/ends',
    'serve/_http/dispatch',
    'serve/_http/reader',
    'serve/_codec/small',
  ],
  '-Og': [
    '_tensors/tensor',
    '_models/blob',
    '_engines/model',
    '_python/runner',
    '_runtime/batches',
    '_runtime/counters',
    '_generation/constraints',
    '_generation/decoder',
    '_generation/scheduler',
    'nnfw/_binding',
    'nnfw/_signature',
    'serve/_http/connections',
  ],
}
  foreach module : modules
    py.extension_module(
      module.split('/')[-1],
      'asyncnnfw' / module + '.pyx',
      cpp_args: [level, '-I' + numpy_include, '-DNPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION'],
      cython_args: ['-Xauto_pickle=False', '--module-name', 'asyncnnfw.' + module.replace('/', '.')],
      dependencies: module.startswith('serve/') ? [] : native_dep,
      override_options: ['cython_language=cpp'],
      install: true,
      install_rpath: '$ORIGIN/..',
      subdir: 'asyncnnfw' / fs.parent(module),
    )
  endforeach
endforeach

install_subdir('asyncnnfw', install_dir: py.get_install_dir(), install_tag: 'python-runtime')
