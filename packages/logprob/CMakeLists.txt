cmake_minimum_required(VERSION 3.25)
project(logprob LANGUAGES NONE)
include(include/extension.cmake)
