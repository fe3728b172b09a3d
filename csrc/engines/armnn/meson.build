armnn = compiler.find_library(
  'armnn', has_headers: 'armnn/ArmNN.hpp', required: get_option('armnn'),
)
armnn_parser = compiler.find_library(
  'armnnTfLiteParser',
  has_headers: 'armnnTfLiteParser/ITfLiteParser.hpp',
  required: get_option('armnn'),
)

if armnn.found() and armnn_parser.found()
  shared_module(
    'asyncnnfw-armnn',
    'adapter.cc',
    dependencies: [native_dep, armnn, armnn_parser],
    install: true,
    install_dir: package_dir,
    install_rpath: '$ORIGIN',
    install_tag: 'runtime',
  )
endif
