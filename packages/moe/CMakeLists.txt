cmake_minimum_required(VERSION 3.25)
project(moe LANGUAGES NONE)
include(include/extension.cmake)
