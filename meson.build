project(
  'asyncnnfw',
  'c',
  'cpp',
  'cython',
  version: '0.3.0',
  meson_version: '>=1.2',
  default_options: ['cpp_std=c++20', 'optimization=2', 'warning_level=1'],
)

fs = import('fs')
py = import('python').find_installation(pure: false)
package_dir = py.get_install_dir() / 'asyncnnfw'

subdir('csrc')

numpy_include = run_command(
  py, '-c', 'import numpy; print(numpy.get_include())', check: true,
).stdout().strip()

foreach module : [
  '_tensors/arrays',
  '_tensors/outputs',
  '_tensors/quick',
  '_tensors/tensor',
  '_models/blob',
  '_models/protobuf',
  '_engines/model',
  '_python/runner',
  '_runtime/batches',
  '_runtime/calls',
  '_runtime/counters',
  '_runtime/pool',
  '_streaming/buffers',
  '_streaming/ends',
  '_generation/decoder',
  '_generation/scheduler',
  'nnfw/_binding',
  'nnfw/_signature',
  'serve/_http/dispatch',
  'serve/_http/connections',
  'serve/_http/reader',
  'serve/_codec/small',
]
  name = module.split('/')[-1]
  py.extension_module(
    name,
    'asyncnnfw' / module + '.pyx',
    cpp_args: ['-I' + numpy_include, '-DNPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION'],
    cython_args: ['-3', '--module-name', 'asyncnnfw.' + module.replace('/', '.')],
    dependencies: module.startswith('serve/') ? [] : native_dep,
    override_options: ['cython_language=cpp'],
    install: true,
    install_rpath: '$ORIGIN/..',
    subdir: 'asyncnnfw' / fs.parent(module),
  )
endforeach

install_subdir('asyncnnfw', install_dir: py.get_install_dir(), install_tag: 'python-runtime')
