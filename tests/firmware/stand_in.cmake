# ExecuTorch's wheel has neither its CMake functions nor the sources of its kernels. These only record what qpipe asks
# for: a registration library defines a macro for each of its operators.
project(executorch NONE)
foreach(library executorch executorch_core portable_kernels ${MORE_LIBRARIES})
  add_library(${library} nothing.c)
endforeach()

function(gen_selected_ops _ name _ operators)
  string(REPLACE "," ";" operators "${operators}")
  set_property(GLOBAL PROPERTY ${name} ${operators})
endfunction()

function(generate_bindings_for_kernels)
endfunction()

function(gen_operators_lib _ name)
  add_library(${name} INTERFACE)
  get_property(operators GLOBAL PROPERTY ${name})
  list(TRANSFORM operators APPEND "=${name}")
  target_compile_definitions(${name} INTERFACE ${operators})
endfunction()

function(gen_selected_max_kernel_num _ name)
  add_custom_target(${name}_max_kernel_num_header)
  get_property(operators GLOBAL PROPERTY ${name})
  file(WRITE ${CMAKE_BINARY_DIR}/registry.txt "${operators}")
  set(${name}_max_kernel_num_include_dir ${CMAKE_BINARY_DIR} PARENT_SCOPE)
endfunction()
