#pragma once

/* Begins the definition that the linker's --wrap puts in place of `name`. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define WRAP(type, name, parameters)                                                               \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters;                                                                   \
  type __wrap_##name parameters
/* NOLINTEND(bugprone-macro-parentheses) */
