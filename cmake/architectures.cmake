# Reads a list in the form of TORCH_CUDA_ARCH_LIST ("8.0 9.0a 12.0+PTX", "Ampere;Hopper").
# Sets `names` to entries such as 90a and 120+PTX, and `flags` to nvcc's options for them.
function(pyops_parse_architectures requested names flags)
  # Each name means what it does to torch.
  set(families Maxwell+Tegra Maxwell Pascal Volta+Tegra Volta Turing Ampere+Tegra Ampere Ada Hopper
               Blackwell+Tegra Blackwell Rubin)
  set(members 5.3 5.0,5.2+PTX 6.0,6.1+PTX 7.2 7.0+PTX 7.5+PTX 8.7 8.0,8.6+PTX 8.9+PTX 9.0+PTX
              11.0 10.0,10.3,12.0,12.1+PTX 10.7+PTX)
  foreach(family member IN ZIP_LISTS families members)
    string(REPLACE "${family}" "${member}" requested "${requested}")
  endforeach()
  string(REGEX MATCHALL "[^ ,;]+" requested "${requested}")
  # An H100 runs 9.0 and 9.0a alike, but only the second has its faster kernels.
  if("9.0+PTX" IN_LIST requested)
    list(APPEND requested 9.0a)
  endif()
  list(TRANSFORM requested REPLACE "^9\\.0$" "9.0a")
  list(REMOVE_DUPLICATES requested)

  set(found_names "")
  set(found_flags "")
  foreach(entry IN LISTS requested)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST: expected entries such as 8.0, 9.0a or 12.0+PTX, got '${entry}'")
    endif()
    if(CMAKE_MATCH_1 LESS 8)
      message(WARNING "TORCH_CUDA_ARCH_LIST: skipping ${entry}; the kernels need 8.0 or later")
      continue()
    endif()
    set(number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    list(APPEND found_names "${number}${CMAKE_MATCH_3}")
    list(APPEND found_flags "-gencode=arch=compute_${number},code=sm_${number}")
    if(CMAKE_MATCH_3)
      list(APPEND found_flags "-gencode=arch=compute_${number},code=compute_${number}")
    endif()
  endforeach()

  if(NOT found_names)
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST names no architecture of 8.0 or later")
  endif()
  list(REMOVE_DUPLICATES found_flags)
  set(${names} "${found_names}" PARENT_SCOPE)
  set(${flags} "${found_flags}" PARENT_SCOPE)
endfunction()
