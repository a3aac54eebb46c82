project('demo', 'cpp')
python = import('python').find_installation(pure: false)
python.extension_module('demo', 'demo.cpp', cpp_pch: 'pch/all.h', include_directories: 'csrc', install: true)
